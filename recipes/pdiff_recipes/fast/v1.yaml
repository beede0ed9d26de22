# `fast` as pdiff 0.1 had it, with a background that is fixed at training. A run that 0.1 began
# resumes under this recipe.
description: "`fast` as version 0.1 had it, with a background that is fixed at training"
footage: {size: 256, fps: 10, history: 5}
scene: {type: fixed-camera, cameras: 32, ignore_clocks: true}
models:
  pixels: # how moving things look
    type: patch-diffusion
    patch: 32
    target: frame-residual
    conditions:
      motion: {type: temporal-difference, last: 2, grey: true, scale: 0.1}
    denoiser: {type: compact-unet, widths: [24, 32]}
    schedule: log-normal
    sampler: {type: denoise, sigma: 0.5, noise: 0}
    train_cropper: motion-weighted
    score_cropper: {type: motion-gated, threshold: 0.08}
    errors: {error: distance}
  motion: # how fast and which way things go, at each depth in the scene
    type: patch-diffusion
    patch: 8
    target: flow
    conditions:
      position: {type: position, spacing: 96, columns: false}
    denoiser: mlp
    schedule: {type: log-normal, sigma: 0.5}
    sampler: {type: denoise, sigma: 0.3, noise: 0}
    train_cropper: {type: motion-weighted, count: 48, threshold: 1, still_weight: 0.002}
    score_cropper: {type: motion-gated, threshold: 1}
    errors: {error: distance}
  scene: &scene # what appears where
    type: patch-diffusion
    patch: 8
    target: foreground
    denoiser: mlp
    schedule: {type: log-normal, sigma: 0.5}
    sampler: {type: denoise, sigma: 0.25, noise: 0}
    train_cropper: {type: motion-weighted, count: 24, threshold: 0.1}
    score_cropper: {type: motion-gated, threshold: 0.1}
    errors: {error: distance}
  stays: # what stands still where
    <<: *scene
    target: {type: foreground, still: true, stray_reach: 0, floor: 0.25}
train:
  steps: 1200
  batch: 8
  learning_rate: 3e-3
  warmup: 100
  decay: 0.5
  clip: 1
  ema: 0.995
  motion_bias: 0.5
  precision: fp32
score:
  type: weighted-sum
  terms:
    pixels: {window: 16, scale: quantile, least_spread: 0.03}
    motion: {window: 8, scale: quantile, least_spread: 0.05, weight: 2}
    # These two speak only when they pass nearly all that normal footage showed.
    scene: &beyond {window: 8, scale: peak, least_spread: 0.4, onset: 1.3, weight: 30}
    stays: *beyond
  despike: true
  knee: 1
  map_smoothing: 1.5
  smoothing: 5
  lookahead: 9
inference: {batch: 32, threads: per-model, precision: fp32}
calibration: {margin: 0.15}

sizes:
  tiny:
    footage: {size: 64}
    train: {steps: 4, batch: 4, warmup: 0}
