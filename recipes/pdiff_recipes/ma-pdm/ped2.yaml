# pdiff train ma-pdm/ped2 --data UCSDped2 --out model
extends: ma-pdm
description: "MA-PDM with the paper's settings for Ped2, which are the defaults"
