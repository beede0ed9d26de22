# pdiff sweep ts-memcvae-table-2 --data ped2=UCSDped2 --data avenue=Avenue --out runs/papers
description: "TS-MemCVAE's ablations, as its prose describes them"
benchmarks: {ped2: null, avenue: null}
views:
  as scored: {protocol: default}
  min-max in each video: {protocol: min-max}
rows:
  no memory:
    recipe: ts-memcvae/no-memory
  bottleneck memory:
    recipe: ts-memcvae/bottleneck-memory
  decoder memory:
    recipe: ts-memcvae/decoder-memory
  three memories, no flow:
    recipe: ts-memcvae/no-flow
  three memories:
    recipe: ts-memcvae
    paper: {ped2: 95.83, avenue: 84.16}
