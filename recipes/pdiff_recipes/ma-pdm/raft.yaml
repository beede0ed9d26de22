# pdiff train ma-pdm/raft --data UCSDped2 --out model
extends: ma-pdm
description: "Table 5, OF: RAFT's flow in place of temporal differences"
models: {main: {conditions: {motion: {type: raft-flow, variant: large}}}}
sizes:
  reduced: {models: {main: {conditions: {motion: {variant: small, least_side: 256}}}}}
  tiny: {models: {main: {conditions: {motion: dis-flow}}}} # RAFT would need a download
