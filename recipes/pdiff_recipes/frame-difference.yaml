# pdiff train frame-difference --data UCSDped2 --out model
description: "An untrained baseline: how much each frame differs from the one before"
footage: {size: 256, stretch: true, resize: bilinear, history: 1}
models: {main: frame-difference}
score:
  type: weighted-sum
  terms: {main: {window: 16}}
inference: {batch: 16}

sizes:
  reduced: {footage: {size: 128}}
  tiny: {footage: {size: 32}}
