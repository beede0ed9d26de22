# pdiff train ma-pdm/uniform-32 --data UCSDped2 --out model
extends: ma-pdm/random-32
description: "Table 3: a fixed grid of crops of 32"
models: {main: {train_cropper: uniform}}
