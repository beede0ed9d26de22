# pdiff sweep ma-pdm-table-2 --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM, Table 2: patch diffusion (PD), appearance (A-C) and motion (M-C)"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
  shanghaitech: ma-pdm/shanghaitech
  ubnormal: ma-pdm/ubnormal
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  PD:
    recipe: ma-pdm/diffusion-only
    set: {score.terms.reconstruction: null} # it has no decoder for α to weigh
    paper: {ped2: 96.8, avenue: 89.2, shanghaitech: 73.9, ubnormal: 56.3}
  A-C:
    recipe: ma-pdm/appearance-only
    paper: {ped2: 95.8, avenue: 86.2, shanghaitech: 72.4, ubnormal: 55.3}
  A-C + M-C:
    recipe: ma-pdm/no-diffusion
    paper: {ped2: 96.7, avenue: 88.8, shanghaitech: 76.7, ubnormal: 57.8}
  PD + A-C:
    recipe: ma-pdm/no-motion
    paper: {ped2: 97.4, avenue: 89.9, shanghaitech: 77.1, ubnormal: 58.4}
  PD + A-C + M-C:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3, shanghaitech: 79.2, ubnormal: 63.4}
