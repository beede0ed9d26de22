# pdiff train ts-memcvae/bottleneck-memory --data UCSDped2 --out model
extends: ts-memcvae
description: "TS-MemCVAE with the bottleneck's memory alone"
models: {main: {memory_depths: [0]}}
