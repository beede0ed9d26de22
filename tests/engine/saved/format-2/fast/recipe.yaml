description: Compact patch diffusion for any fixed camera, trained in minutes on a CPU
footage:
  size: 64
  stretch: false
  colour: auto
  fps: 10.0
  resize: area
  history: 5
models:
  pixels:
    type: patch-diffusion
    patch: 32
    target:
      type: frame-residual
      scale: 0.1
    conditions:
      motion:
        type: temporal-difference
        last: 2
        grey: true
        scale: 0.1
    denoiser:
      type: compact-unet
      widths:
      - 4
      - 4
      fold: 4
      embedding: 32
    schedule:
      type: log-normal
      sigma: 0.6
      spread: 0.8
    sampler:
      type: denoise
      sigma: 0.5
      noise: 0.0
    train_cropper:
      type: motion-weighted
      count: 4
      threshold: 0.04
      still_weight: 0.02
    score_cropper:
      type: motion-gated
      stride: null
      threshold: 0.08
    errors:
      error:
        type: distance
  motion:
    type: patch-diffusion
    patch: 8
    target:
      type: flow
      source:
        type: lk-flow
        scale: 4.0
        levels:
        - 4
        - 2
        - 2
        edge: 0.04
        outlier: 0.03
        damping: 0.0001
        fast_things: true
        least_change: 0.08
      frames: 3
      still: 0.2
      despike: true
    conditions:
      position:
        type: position
        spacing: 96
        columns: false
        width: 32
    denoiser:
      type: mlp
      width: 4
      depth: 2
      embedding: 32
    schedule:
      type: log-normal
      sigma: 0.5
      spread: 0.8
    sampler:
      type: denoise
      sigma: 0.3
      noise: 0.0
    train_cropper:
      type: motion-weighted
      count: 48
      threshold: 1.0
      still_weight: 0.002
    score_cropper:
      type: motion-gated
      stride: null
      threshold: 1.0
    errors:
      error:
        type: distance
  scene:
    type: patch-diffusion
    patch: 8
    target:
      type: presence
      background:
        type: running-background
        tolerance: 0.12
      reach:
      - 16
      - 56
      floor: 0.1
    conditions: {}
    denoiser:
      type: mlp
      width: 4
      depth: 1
      embedding: 32
    schedule:
      type: log-normal
      sigma: 0.5
      spread: 0.8
    sampler:
      type: denoise
      sigma: 0.25
      noise: 0.0
    train_cropper:
      type: motion-weighted
      count: 24
      threshold: 0.2
      still_weight: 0.01
    score_cropper:
      type: motion-gated
      stride: null
      threshold: 0.4
    errors:
      error:
        type: distance
  stays:
    type: patch-diffusion
    patch: 8
    target:
      type: dwell
      background:
        type: running-background
        tolerance: 0.12
      reach:
      - 48
      - 56
      floor: 0.1
    conditions: {}
    denoiser:
      type: mlp
      width: 4
      depth: 1
      embedding: 32
    schedule:
      type: log-normal
      sigma: 0.5
      spread: 0.8
    sampler:
      type: denoise
      sigma: 0.25
      noise: 0.0
    train_cropper:
      type: motion-weighted
      count: 24
      threshold: 0.2
      still_weight: 0.01
    score_cropper:
      type: motion-gated
      stride: null
      threshold: 0.4
    errors:
      error:
        type: distance
  colour:
    type: patch-diffusion
    patch: 8
    target:
      type: tint
      background:
        type: running-background
        tolerance: 0.12
    conditions: {}
    denoiser:
      type: mlp
      width: 4
      depth: 1
      embedding: 32
    schedule:
      type: log-normal
      sigma: 0.5
      spread: 0.8
    sampler:
      type: denoise
      sigma: 0.25
      noise: 0.0
    train_cropper:
      type: motion-weighted
      count: 24
      threshold: 0.2
      still_weight: 0.01
    score_cropper:
      type: motion-gated
      stride: null
      threshold: 0.4
    errors:
      error:
        type: distance
train:
  steps: 4
  epochs: 1.0
  batch: 4
  micro_batch: null
  learning_rate: 0.003
  weight_decay: 0.0
  warmup: 0
  decay: 0.5
  clip: 1.0
  ema: 0.995
  motion_bias: 0.5
  precision: fp32
  compile: false
  checkpoint_seconds: 300.0
  checkpoints_kept: 2
  log_every: 25
  trackers: []
  pictures_every: 500
scene:
  type: aligned-camera
  cameras: 32
  ignore_clocks: true
  least_shift: 1.5
  least_likeness: 0.15
score:
  type: positive-sum
  terms:
    pixels:
      model: null
      map: error
      weight: 1.0
      window: 16
      transform: none
      scale: quantile
      least_spread: 0.03
      onset: null
      description: Something moves in an unfamiliar way.
      slow_discount: 4.0
    motion:
      model: null
      map: error
      weight: 1.5
      window: 8
      transform: none
      scale: quantile
      least_spread: 0.05
      onset: null
      description: Something moves too fast, or the wrong way.
      slow_discount: 1.5
    scene:
      model: null
      map: error
      weight: 3.0
      window: 8
      transform: none
      scale: peak
      least_spread: 0.5
      onset: 1.0
      description: Something is where nothing like it goes.
      slow_discount: 0.0
    stays:
      model: null
      map: error
      weight: 2.0
      window: 8
      transform: none
      scale: peak
      least_spread: 0.4
      onset: 0.4
      description: Something has stopped where nothing stays so long.
      slow_discount: 0.0
    colour:
      model: null
      map: error
      weight: 3.0
      window: 8
      transform: none
      scale: peak
      least_spread: 0.2
      onset: 1.0
      description: Something has an unfamiliar colour.
      slow_discount: 0.0
  despike: true
  knee: 1.0
  map_smoothing: 1.5
  smoothing: 5.0
  lookahead: 9
  least_threshold: 1.75
  accepted:
    type: exemplars
    reach: 32.0
    resolution: 0.15
    most: 1000
  likeness:
  - 0.35
  - 0.5
inference:
  batch: 32
  threads: per-model
  precision: fp32
  compile: false
calibration:
  holdout: 0.15
  frames: 6000
  margin: 0.0
  release: 0.8
  outlier_ratio: 1.25
events:
  settle_seconds: 120.0
