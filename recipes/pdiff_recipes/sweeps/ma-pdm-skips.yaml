# pdiff sweep ma-pdm-skips --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "MA-PDM's supplement: where the appearance skips come from"
benchmarks:
  ped2: ma-pdm/ped2
  avenue: ma-pdm/avenue
  shanghaitech: ma-pdm/shanghaitech
views:
  unsmoothed: {protocol: default}
  released smoothing: {protocol: ma-pdm}
rows:
  encoder:
    recipe: ma-pdm
    paper: {ped2: 98.6, avenue: 91.3, shanghaitech: 79.2}
  decoder:
    recipe: ma-pdm/decoder-skips
    paper: {ped2: 97.2, avenue: 88.2, shanghaitech: 77.2}
  both:
    recipe: ma-pdm/both-skips
    paper: {ped2: 98.6, avenue: 90.7, shanghaitech: 79.0}
