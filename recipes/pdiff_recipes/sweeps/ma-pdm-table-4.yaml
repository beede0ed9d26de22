# pdiff sweep ma-pdm-table-4 --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM, Table 4: memories"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
  shanghaitech: ma-pdm/shanghaitech
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  W/O:
    recipe: ma-pdm/no-memory
    paper: {ped2: 98.0, avenue: 89.9, shanghaitech: 77.9}
  G-M:
    recipe: ma-pdm/global-memory
    paper: {ped2: 98.6, avenue: 90.2, shanghaitech: 78.7}
  P-M:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3, shanghaitech: 79.2}
