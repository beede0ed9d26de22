# pdiff train ma-pdm/uniform-128 --data UCSDped2 --out model
extends: ma-pdm/random-128
description: "Table 3: a fixed grid of crops of 128"
models: {main: {train_cropper: uniform}}
