# pdiff sweep ma-pdm-strides --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM's supplement: the stride between scored patches"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  stride 64:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3}
  stride 48:
    recipe: ma-pdm/stride-48
    weights_of: ma-pdm
    paper: {ped2: 98.5, avenue: 91.3}
  stride 32:
    recipe: ma-pdm/stride-32
    weights_of: ma-pdm
    paper: {ped2: 98.6, avenue: 91.2}
