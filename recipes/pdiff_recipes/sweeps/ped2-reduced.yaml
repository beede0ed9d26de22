# pdiff sweep ped2-reduced --data UCSDped2 --out runs/papers
description: Both papers' main rows on Ped2, at a size that a CPU can train
size: reduced
benchmarks: {ped2: null}
views:
  mean: {window: null}
  window: {window: 16}
  mean, smoothed: {window: null, protocol: ma-pdm}
  window, smoothed: {window: 16, protocol: ma-pdm}
  mean, min-max: {window: null, protocol: min-max}
rows:
  PD: {recipe: ma-pdm/diffusion-only, paper: 96.8}
  A-C: {recipe: ma-pdm/appearance-only, paper: 95.8}
  A-C + M-C: {recipe: ma-pdm/no-diffusion, paper: 96.7}
  PD + A-C: {recipe: ma-pdm/no-motion, paper: 97.4}
  PD + A-C + M-C: {recipe: ma-pdm, paper: 98.6}
  RAFT for M-C: {recipe: ma-pdm/raft, paper: 93.7}
  TS-MemCVAE: {recipe: ts-memcvae, paper: 95.83}
  # With MA-PDM's history, the baselines are judged on the same frames as its rows.
  frame difference: {recipe: frame-difference, set: {footage.history: 6}}
  flow speed: {recipe: flow-speed, set: {footage.history: 6}}
