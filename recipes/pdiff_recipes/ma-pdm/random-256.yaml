# pdiff train ma-pdm/random-256 --data UCSDped2 --out model
extends: ma-pdm
description: "Table 3: random crops of 256"
models: {main: {patch: 256}}
sizes:
  reduced: {models: {main: {patch: 128}}}
  tiny: {models: {main: {patch: 32}}}
