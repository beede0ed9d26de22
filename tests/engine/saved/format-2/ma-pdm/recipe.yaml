description: MA-PDM at full size, with the paper's settings for Ped2
footage:
  size: 32
  stretch: true
  colour: rgb
  fps: null
  resize: bilinear
  history: 6
models:
  main:
    type: patch-diffusion
    patch: 8
    target:
      type: next-frame
    conditions:
      motion:
        type: temporal-difference
        last: null
        grey: false
        scale: 1.0
      appearance:
        type: appearance-encoder
        widths:
        - 4
        - 4
        attention:
        - 1
        groups: null
        memory:
          type: patch
          slots: 4
        skips: encoder
        reconstruction_weight: 0.1
    denoiser:
      type: unet
      widths:
      - 4
      - 4
      attention:
      - 1
      groups: null
    schedule:
      type: linear
      beta_start: 0.0001
      beta_end: 0.02
      timesteps: 1000
      prediction: epsilon
    sampler:
      type: ddim
      steps: 5
    train_cropper:
      type: random
      count: null
    score_cropper:
      type: sliding-window
      stride: null
    errors:
      error:
        type: squared
train:
  steps: 4
  epochs: 1000.0
  batch: 4
  micro_batch: null
  learning_rate: 0.0002
  weight_decay: 0.0
  warmup: 0
  decay: 0.0
  clip: null
  ema: 0.9999
  motion_bias: 0.0
  precision: auto
  compile: false
  checkpoint_seconds: 0.0
  checkpoints_kept: 2
  log_every: 25
  trackers: []
  pictures_every: 500
scene:
  type: fixed-camera
  cameras: 1
  ignore_clocks: false
score:
  type: weighted-sum
  terms:
    prediction:
      model: main
      map: error
      weight: 1.0
      window: null
      transform: none
      scale: none
      least_spread: 1e-09
      onset: null
      description: ''
    reconstruction:
      model: main
      map: appearance
      weight: 0.0
      window: null
      transform: none
      scale: none
      least_spread: 1e-09
      onset: null
      description: ''
  despike: false
  knee: null
  map_smoothing: 0.0
  smoothing: 0.0
  lookahead: 10
inference:
  batch: 16
  threads: shared
  precision: auto
  compile: false
calibration:
  holdout: 0.0
  frames: 16
  margin: 0.25
  release: 0.6
  outlier_ratio: 1.25
events:
  settle_seconds: 120.0
