# pdiff sweep fast-ablation --data UCSDped2 --out runs/fast
description: What each part of `fast` is worth
recipe: fast
rows:
  fast: {}
  pixels alone:
    rescore:
      score.terms: {motion: &off {weight: 0}, scene: *off, stays: *off, colour: *off}
  motion alone:
    rescore:
      score.terms: {pixels: *off, scene: *off, stays: *off, colour: *off}
  pixels and motion:
    rescore:
      score.terms: {scene: *off, stays: *off, colour: *off}
  scene, stays and colour:
    rescore:
      score.terms: {pixels: *off, motion: *off}
  no filtering over time:
    rescore: {score.despike: false, score.map_smoothing: 0, score.smoothing: 0}
  no conditions:
    set: {models.pixels.conditions.motion: null, models.motion.conditions.position: null}
  untrained:
    set: {train.steps: 0}
