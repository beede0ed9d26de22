# pdiff train ma-pdm/no-motion --data UCSDped2 --out model
extends: ma-pdm
description: "Table 2, PD + A-C: the raw frames in place of their differences"
models: {main: {conditions: {motion: raw-frames}}}
