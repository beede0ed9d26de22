# pdiff train ma-pdm/diffusion-only --data UCSDped2 --out model
extends: ma-pdm/no-motion
description: "Table 2, PD: patch diffusion on the six raw frames"
models: {main: {conditions: {appearance: null}}}
score: {terms: {reconstruction: null}}
