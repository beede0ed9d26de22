# pdiff train ma-pdm/avenue --data Avenue --out model
extends: ma-pdm
description: "MA-PDM with the paper's settings for Avenue"
train: {epochs: 300}
score: {terms: {reconstruction: {weight: 0.2}}}
