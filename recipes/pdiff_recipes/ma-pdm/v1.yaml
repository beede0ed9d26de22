# `ma-pdm` as pdiff 0.1 had it. A run that 0.1 began resumes under this recipe.
description: "`ma-pdm` as version 0.1 had it, which differs only at the reduced size"
footage: {size: 256, stretch: true, colour: rgb, resize: bilinear, history: 6}
models:
  main:
    type: patch-diffusion
    patch: 64
    target: next-frame
    conditions:
      motion: temporal-difference
      appearance: {type: appearance-encoder, memory: patch}
    denoiser: unet
    schedule: linear
    sampler: {type: ddim, steps: 5}
    train_cropper: random
    score_cropper: sliding-window
train: {epochs: 1000, batch: 16, learning_rate: 2e-4, ema: 0.9999}
score:
  type: weighted-sum
  terms: # Eq. 16
    prediction: {model: main}
    reconstruction: {model: main, map: appearance, weight: 0} # α
calibration: {holdout: 0, frames: 64} # the paper trains on all of the footage

sizes:
  reduced: # minutes on a CPU. It predicts the clean patch, which is learned far sooner than noise
    footage: {size: 128, colour: grey}
    models:
      main:
        patch: 32
        conditions: {appearance: {widths: [16, 32, 32, 64], attention: []}}
        denoiser: {widths: [16, 32, 32, 64], attention: []}
        schedule: {prediction: sample}
    train: {steps: 1250, batch: 4, learning_rate: 5e-3, warmup: 50, decay: 0.5, clip: 1, ema: 0.99}
    inference: {batch: 4}
  tiny:
    footage: {size: 32}
    models:
      main:
        patch: 8
        conditions: {appearance: {widths: [8, 16], attention: [1]}}
        denoiser: {widths: [8, 16], attention: [1]}
    train: {steps: 4, batch: 4}
    inference: {batch: 16}
    calibration: {frames: 16}
