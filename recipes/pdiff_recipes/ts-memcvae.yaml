# pdiff train ts-memcvae --data UCSDped2 --out model
description: "TS-MemCVAE, rebuilt from its paper's prose"
footage: {size: 224, stretch: true, colour: rgb, resize: bilinear, history: 4}
models:
  main:
    type: ts-memcvae
    flow: {type: dis-flow, finest_scale: 0, scale: 2} # coarser flow can't tell a cyclist's speed
    reconstructs: flow # the paper allows either stream
    memory: prototype
    cvae_widths: [32, 64] # the whole picture must pass through z
    kl_weight: 1e-4
train: {epochs: 60, batch: 4, learning_rate: 2e-4, ema: 0.99} # the paper gives only the rate
score:
  type: weighted-sum
  terms: # 0.5 × (β × reconstruction + (1 − β) × memory) + 0.5 × prediction, with β = 0.9
    reconstruction: {model: main, map: reconstruction, transform: log, scale: range, weight: 0.45}
    memory: {model: main, map: memory, scale: range, weight: 0.05}
    prediction: {model: main, scale: range, weight: 0.5}
calibration: {holdout: 0, frames: 120, spread: true}

sizes:
  reduced:
    footage: {size: 128, colour: grey}
    models: {main: {flow: {scale: 1}, widths: [8, 16, 32, 32], cvae_widths: [16, 32], latent: 16}}
    train: {steps: 3000, batch: 2, learning_rate: 4e-3, warmup: 50, decay: 0.5, clip: 1}
    inference: {batch: 4}
    calibration: {frames: 640}
  tiny:
    footage: {size: 32}
    models: {main: {widths: [4, 8, 8, 8], cvae_widths: [4, 8], latent: 4}}
    train: {steps: 4}
    inference: {batch: 16}
    calibration: {frames: 32}
