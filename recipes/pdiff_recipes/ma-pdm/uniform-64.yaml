# pdiff train ma-pdm/uniform-64 --data UCSDped2 --out model
extends: ma-pdm
description: "Table 3: a fixed grid of crops of 64"
models: {main: {train_cropper: uniform}}
