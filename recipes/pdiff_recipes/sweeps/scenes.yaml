# pdiff sweep scenes --data SCENES --recipe fast --out runs/scenes
description: A recipe, unchanged, on every scene in a folder
scenes: true
seeds: [0, 1, 2]
rows:
  fast: fast
