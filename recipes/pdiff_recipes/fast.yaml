# Our own recipe: it trains in minutes on a CPU, on any fixed camera.
#   pdiff train fast --data normal/ --out model
description: Compact patch diffusion for any fixed camera, trained in minutes on a CPU
footage: {size: 256, fps: 10, history: 3, cameras: 32, ignore_clocks: true}
models:
  pixels:
    type: patch-diffusion
    patch: 32
    target: frame-residual
    conditions:
      motion: {type: temporal-difference, grey: true, scale: 0.1}
      position: position
    denoiser: compact-unet
    schedule: log-normal
    sampler: {type: denoise, sigma: 0.5}
    train_cropper: motion-weighted
    score_cropper: motion-gated
train:
  steps: 2000
  batch: 8
  learning_rate: 2e-3
  warmup: 100
  decay: 0.5
  clip: 1
  ema: 0.995
  motion_bias: 0.8
  precision: fp32
score:
  terms:
    pixels: {window: 16, scale: quantile}
  median: 1
  smoothing: 3
  lookahead: 9
  batch: 32
  precision: fp32
  compile: false

sizes:
  tiny:
    footage: {size: 64}
    train: {steps: 4, batch: 4, warmup: 0}
