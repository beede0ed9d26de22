# pdiff sweep ma-pdm-table-3 --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM, Table 3: patch sizes and cropping"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
  shanghaitech: ma-pdm/shanghaitech
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  random 32:
    recipe: ma-pdm/random-32
    paper: {ped2: 98.6, avenue: 90.2, shanghaitech: 78.7}
  random 64:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3, shanghaitech: 79.2}
  random 128:
    recipe: ma-pdm/random-128
    paper: {ped2: 97.2, avenue: 89.9, shanghaitech: 78.9}
  random 256:
    recipe: ma-pdm/random-256
    paper: {ped2: 96.8, avenue: 88.7, shanghaitech: 74.8}
  uniform 32:
    recipe: ma-pdm/uniform-32
    paper: {ped2: 97.7, avenue: 88.7, shanghaitech: 73.3}
  uniform 64:
    recipe: ma-pdm/uniform-64
    paper: {ped2: 97.3, avenue: 89.4, shanghaitech: 77.6}
  uniform 128:
    recipe: ma-pdm/uniform-128
    paper: {ped2: 96.2, avenue: 89.1, shanghaitech: 76.4}
