# Our own recipe: five small patch diffusions that train in minutes on a CPU, on any fixed camera.
#   pdiff train fast --data normal/ --out model
description: Compact patch diffusion for any fixed camera, trained in minutes on a CPU
footage: {size: 256, fps: 10, history: 5}
scene: {type: aligned-camera, cameras: 32, ignore_clocks: true}
models:
  pixels: # how moving things look
    type: patch-diffusion
    patch: 32
    target: frame-residual
    conditions:
      motion: {type: temporal-difference, last: 2, grey: true, scale: 0.1}
    denoiser: {type: compact-unet, widths: [16]}
    schedule: log-normal
    sampler: {type: denoise, sigma: 0.5, noise: 0}
    train_cropper: motion-weighted
    score_cropper: {type: motion-gated, threshold: 0.08}
    errors: {error: distance}
    merge: errors
  motion: # how fast and which way things go, at each depth in the scene
    type: patch-diffusion
    patch: 8
    target:
      type: flow
      source: {type: lk-flow, fast_things: true, least_change: 0.08}
      despike: true
    conditions:
      position: {type: position, spacing: 96, columns: false}
    denoiser: mlp
    schedule: {type: log-normal, sigma: 0.5}
    sampler: {type: denoise, sigma: 0.3, noise: 0}
    train_cropper: {type: motion-weighted, count: 48, threshold: 1, still_weight: 0.002}
    score_cropper: {type: motion-gated, threshold: 1}
    errors: {error: distance}
    merge: errors
  # The next three describe the things in front of each stream's running background.
  scene: &things # what appears where
    type: patch-diffusion
    patch: 8
    target: presence
    denoiser: {type: mlp, width: 32, depth: 1}
    schedule: {type: log-normal, sigma: 0.5}
    sampler: {type: denoise, sigma: 0.25, noise: 0}
    train_cropper: {type: motion-weighted, count: 24, threshold: 0.2, still_weight: 0.01}
    score_cropper: {type: motion-gated, threshold: 0.4}
    errors: {error: distance}
    merge: errors
  stays: # what stands still where
    <<: *things
    target: {type: dwell, reach: [48, 56]} # Few stop, so few places are seen.
  colour:
    <<: *things
    target: tint
train:
  steps: 800
  batch: 8
  learning_rate: 3e-3
  warmup: 100
  decay: 0.5
  clip: 1
  ema: 0.995
  motion_bias: 0.5
  precision: fp32
  threads: 1 # A second gains nothing on networks this small.
score:
  type: positive-sum
  terms:
    # These two are summed.
    pixels:
      description: Something moves in an unfamiliar way.
      window: 16
      scale: quantile
      least_spread: 0.03
      slow_discount: 4
    motion:
      description: Something moves too fast, or the wrong way.
      window: 8
      scale: quantile
      least_spread: 0.05
      weight: 1.5
      slow_discount: 1.5
    # Each of the others counts only above its onset, where 1 is the most of normal footage.
    scene:
      description: Something is where nothing like it goes.
      window: 8
      scale: peak
      least_spread: 0.5
      onset: 1
      weight: 3
    stays:
      description: Something has stopped where nothing stays so long.
      window: 8
      scale: peak
      least_spread: 0.4
      onset: 0.4 # Even a usual stay adds a little: most lasting incidents are still.
      weight: 2
    colour:
      description: Something has an unfamiliar colour.
      window: 8
      scale: peak
      least_spread: 0.2
      onset: 1
      weight: 3
  despike: true
  knee: 1
  map_smoothing: 1.5
  smoothing: 5
  lookahead: 9
  least_threshold: 1.75
inference: {batch: 64, threads: per-model, precision: fp32, idle: {}}
calibration: {margin: 0, release: 0.8} # High, since the score is logarithmic.

sizes:
  tiny:
    footage: {size: 64}
    train: {steps: 4, batch: 4, warmup: 0}
