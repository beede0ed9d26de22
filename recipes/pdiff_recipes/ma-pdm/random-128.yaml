# pdiff train ma-pdm/random-128 --data UCSDped2 --out model
extends: ma-pdm
description: "Table 3: random crops of 128"
models: {main: {patch: 128}}
sizes:
  reduced: {models: {main: {patch: 64}}}
  tiny: {models: {main: {patch: 16}}}
