# pdiff train ts-memcvae/decoder-memory --data UCSDped2 --out model
extends: ts-memcvae
description: "TS-MemCVAE with the first decoder level's memory alone"
models: {main: {memory_depths: [1]}}
