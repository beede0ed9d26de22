# pdiff train ma-pdm/no-memory --data UCSDped2 --out model
extends: ma-pdm
description: "Table 4, W/O: no memory"
models: {main: {conditions: {appearance: {memory: none}}}}
