# pdiff train ma-pdm/no-diffusion --data UCSDped2 --out model
extends: ma-pdm
description: "Table 2, A-C + M-C: a one-pass predictor of the whole frame, with no noise"
models:
  main:
    patch: 256
    conditions: {appearance: {memory: global}}
    schedule: none
    sampler: direct
sizes:
  reduced: {models: {main: {patch: 128}}}
  tiny: {models: {main: {patch: 32}}}
