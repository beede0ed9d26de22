# pdiff train ma-pdm/decoder-skips --data UCSDped2 --out model
extends: ma-pdm
description: "Supplement: skips from the appearance decoder"
models: {main: {conditions: {appearance: {skips: decoder}}}}
