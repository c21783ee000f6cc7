# The effect of the latent loss alone: `control` has the masking and warm-up of `jepa`, and a latent weight of 0.
extends: paper.yaml
seeds: [0, 1, 2, 3, 4, 5]
contrast: {a: jepa, b: control}

arms:
  control: {like: jepa, objective.latent_weight: 0}
