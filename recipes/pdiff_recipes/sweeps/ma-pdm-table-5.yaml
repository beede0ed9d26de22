# pdiff sweep ma-pdm-table-5 --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM, Table 5: optical flow (OF) against temporal difference (TD)"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  OF:
    recipe: ma-pdm/raft
    paper: {ped2: 93.7, avenue: 88.7}
  TD:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3}
