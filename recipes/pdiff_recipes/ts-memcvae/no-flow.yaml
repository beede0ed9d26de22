# pdiff train ts-memcvae/no-flow --data UCSDped2 --out model
extends: ts-memcvae
description: "TS-MemCVAE on frames alone"
models: {main: {flow: null, reconstructs: frames}}
