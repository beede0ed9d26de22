# `ts-memcvae` as pdiff 0.1 had it. A run that 0.1 began resumes under this recipe.
description: "`ts-memcvae` as version 0.1 had it, which scores below frame difference"
footage: {size: 224, stretch: true, colour: rgb, resize: bilinear, history: 4}
models:
  main: {type: ts-memcvae, flow: dis-flow, memory: prototype}
train: {epochs: 60, batch: 4, learning_rate: 2e-4, ema: 0.99} # the paper gives only the rate
score:
  type: weighted-sum
  terms: # 0.5 × (β × reconstruction + (1 − β) × memory) + 0.5 × prediction, with β = 0.9
    reconstruction: {model: main, map: reconstruction, transform: log, scale: range, weight: 0.45}
    memory: {model: main, map: memory, scale: range, weight: 0.05}
    prediction: {model: main, scale: range, weight: 0.5}
calibration: {holdout: 0}

sizes:
  reduced:
    footage: {size: 128, colour: grey}
    models: {main: {widths: [16, 32, 48, 64], latent: 32}}
    train: {steps: 1200, batch: 8, learning_rate: 2e-3, warmup: 50, decay: 0.5, clip: 1}
    inference: {batch: 4}
  tiny:
    footage: {size: 32}
    models: {main: {widths: [4, 8, 8, 8], latent: 4}}
    train: {steps: 4}
    inference: {batch: 16}
    calibration: {frames: 32}
