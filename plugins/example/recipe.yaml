extends: fast
models.pixels.conditions.outline: {type: edges, gain: 8}
