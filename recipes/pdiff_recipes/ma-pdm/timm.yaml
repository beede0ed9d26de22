# pdiff train ma-pdm/timm --data UCSDped2 --out model
extends: ma-pdm
description: "MA-PDM with a frozen timm backbone in place of its appearance encoder"
models: {main: {conditions: {appearance: {type: timm, backbone: resnet18.a1_in1k}}}}
score: {terms: {reconstruction: null}}
sizes:
  tiny: {models: {main: {conditions: {appearance: {backbone: test_resnet, pretrained: false}}}}}
