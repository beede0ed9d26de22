# pdiff sweep fast-ablation --data UCSDped2 --out runs/fast
description: What each part of `fast` is worth
recipe: fast
rows:
  fast: {}
  pixels alone:
    rescore: {score.terms: {motion: {weight: 0}, scene: {weight: 0}, stays: {weight: 0}}}
  motion alone:
    rescore: {score.terms: {pixels: {weight: 0}, scene: {weight: 0}, stays: {weight: 0}}}
  scene alone:
    rescore: {score.terms: {pixels: {weight: 0}, motion: {weight: 0}, scene: {onset: null}, stays: {weight: 0}}}
  stays alone:
    rescore: {score.terms: {pixels: {weight: 0}, motion: {weight: 0}, scene: {weight: 0}, stays: {onset: null}}}
  pixels and motion:
    rescore: {score.terms: {scene: {weight: 0}, stays: {weight: 0}}}
  no filtering over time:
    rescore: {score.despike: false, score.map_smoothing: 0, score.smoothing: 0}
  no conditions:
    set: {models.pixels.conditions.motion: null, models.motion.conditions.position: null}
  untrained:
    set: {train.steps: 0}
