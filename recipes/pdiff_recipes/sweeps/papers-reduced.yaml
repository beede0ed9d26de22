# pdiff sweep papers-reduced --data normal/ --test test/ --labels labels.csv --out runs/papers
description: Both papers' models and frame difference on any footage, at a size that a CPU can train
size: reduced
views:
  mean: {window: null}
  mean, ma-pdm: {window: null, protocol: ma-pdm}
  mean, min-max: {window: null, protocol: min-max}
  window: {window: 16}
rows:
  MA-PDM: ma-pdm
  TS-MemCVAE: ts-memcvae
  frame difference: {recipe: frame-difference, set: {footage.history: 6}}
