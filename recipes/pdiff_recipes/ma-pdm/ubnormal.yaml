# pdiff train ma-pdm/ubnormal --data UBnormal --out model
extends: ma-pdm
description: "MA-PDM with the paper's settings for UBnormal"
train: {epochs: 40}
score: {terms: {reconstruction: {weight: 1}}}
