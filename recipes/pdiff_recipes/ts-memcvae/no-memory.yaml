# pdiff train ts-memcvae/no-memory --data UCSDped2 --out model
extends: ts-memcvae
description: "TS-MemCVAE with no memory"
models: {main: {memory_depths: []}}
score: {terms: {memory: null}}
