# pdiff train ma-pdm/stride-48 --data UCSDped2 --out model
extends: ma-pdm
description: "Supplement: overlapping patches at a stride of 48"
models: {main: {score_cropper: {stride: 48}}}
sizes:
  reduced: {models: {main: {score_cropper: {stride: 24}}}}
  tiny: {models: {main: {score_cropper: {stride: 6}}}}
