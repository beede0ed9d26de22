# pdiff train ma-pdm/random-32 --data UCSDped2 --out model
extends: ma-pdm
description: "Table 3: random crops of 32"
models: {main: {patch: 32}}
sizes:
  reduced: {models: {main: {patch: 16}}}
  tiny: {models: {main: {patch: 4}}}
