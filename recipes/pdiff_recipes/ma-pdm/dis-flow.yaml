# pdiff train ma-pdm/dis-flow --data UCSDped2 --out model
extends: ma-pdm
description: "MA-PDM with DIS flow, which needs no weights, in place of temporal differences"
models: {main: {conditions: {motion: dis-flow}}}
