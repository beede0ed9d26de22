# pdiff train ma-pdm/both-skips --data UCSDped2 --out model
extends: ma-pdm
description: "Supplement: skips from the appearance encoder and decoder"
models: {main: {conditions: {appearance: {skips: both}}}}
