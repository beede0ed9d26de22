# pdiff train ma-pdm/appearance-only --data UCSDped2 --out model
extends: ma-pdm/no-diffusion
description: "Table 2, A-C: the one-pass predictor on the six raw frames"
models: {main: {conditions: {motion: raw-frames}}}
