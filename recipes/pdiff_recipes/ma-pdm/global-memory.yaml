# pdiff train ma-pdm/global-memory --data UCSDped2 --out model
extends: ma-pdm
description: "Table 4, G-M: one bank of all 1,024 slots"
models: {main: {conditions: {appearance: {memory: global}}}}
