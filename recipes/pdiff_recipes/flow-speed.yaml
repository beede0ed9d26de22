# pdiff train flow-speed --data UCSDped2 --out model
extends: frame-difference
description: "An untrained baseline: the speed of the fastest thing in view"
models: {main: {type: flow-speed, flow: dis-flow}}
sizes:
  reduced: {footage: {size: 256}} # there is no training to shorten, and flow needs the detail
