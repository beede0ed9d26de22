# pdiff train ma-pdm/shanghaitech --data shanghaitech --out model
extends: ma-pdm
description: "MA-PDM with the paper's settings for ShanghaiTech"
train: {epochs: 30}
score: {terms: {reconstruction: {weight: 0.3}}}
