# pdiff train ma-pdm/stride-32 --data UCSDped2 --out model
extends: ma-pdm
description: "Supplement: overlapping patches at a stride of 32"
models: {main: {score_cropper: {stride: 32}}}
sizes:
  reduced: {models: {main: {score_cropper: {stride: 16}}}}
  tiny: {models: {main: {score_cropper: {stride: 4}}}}
