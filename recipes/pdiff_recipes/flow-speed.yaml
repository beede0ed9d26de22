# pdiff train flow-speed --data UCSDped2 --out model
extends: frame-difference
description: "An untrained baseline: the speed of the fastest thing in view"
models: {main: {type: flow-speed, flow: dis-flow}}
