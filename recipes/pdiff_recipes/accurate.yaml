# `fast`, and patch diffusion on a pretrained backbone's features. Training downloads it once.
#   pdiff train accurate --data normal/ --out model
extends: fast
description: The recipe `fast` with DINOv2's features, which know more of what things look like
models:
  look: # what things look like, where they are
    type: patch-diffusion
    patch: 14
    target:
      type: feature-residual
      features: {type: timm, backbone: vit_small_patch14_dinov2.lvd142m, stage: 7, fps: 1}
      memory: {type: prototypes, slots: 512}
    conditions:
      position: {type: position, spacing: 96}
    denoiser: {type: mlp, width: 128, depth: 1}
    schedule: {type: log-normal, sigma: 1.5}
    sampler: {type: denoise, sigma: 2, noise: 0}
    train_cropper: {type: motion-weighted, count: 16, threshold: 0.05, still_weight: 0.01}
    score_cropper: {type: motion-gated, threshold: 0.05}
    errors: {error: distance}
    merge: errors
score:
  terms:
    look:
      description: Something looks unlike anything in the normal footage.
      window: 28
      scale: peak
      least_spread: 11 # What familiar things leave unexplained.
      onset: 1.2 # New people are always a little unfamiliar.
      weight: 6
inference: {threads: shared} # The backbone is most of the work, so it gets every core.

sizes:
  tiny:
    models:
      look:
        target:
          features: {backbone: test_vit, pretrained: false, stage: 0, size: 64, stride: 16}
          memory: {slots: 16}
