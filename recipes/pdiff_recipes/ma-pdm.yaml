# MA-PDM (Zhou et al., AAAI 2025) at full size, with the paper's settings for Ped2.
#   accelerate launch -m pdiff train ma-pdm --data UCSDped2 --out runs/ma-pdm
description: MA-PDM at full size, with the paper's settings for Ped2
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
  reduced: # minutes on a CPU. docs/papers.md lists how it departs from the paper
    footage: {size: 128, colour: grey}
    models:
      main:
        patch: 32
        target: frame-residual # so that no training is spent on copying the background
        conditions:
          motion: {scale: 0.1} # in the target's units
          appearance: {widths: [16, 32, 32, 64], attention: []}
        denoiser: {widths: [16, 32, 32, 64], attention: []}
        schedule: {prediction: sample} # learned far sooner than the noise
        sampler: {steps: 1} # further steps add random detail, which counts as error
    train: {steps: 2400, batch: 2, learning_rate: 3e-3, warmup: 50, decay: 0.5, clip: 1, ema: 0.99}
    score: {terms: {prediction: {weight: 0.0025}}} # back to pixels in [0, 1], which α assumes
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
