# Tests whether the latent loss improves the stage that trains the shipped encoder. The arms are otherwise identical.
extends: default-2
name: shipped-latent
seeds: [0, 1, 2, 3, 4, 5]
workers: 1
contrast: {a: latent, b: encoder, metric: log_loss}
verdict: {smallest_difference: 0.003}

stop: {max_steps: 2000}
checkpoints: {snapshot_every: 1000000}
scoring: {protocol: fair, splits: 2}

arms:
  latent: {like: encoder, model.predictor_layers: 1, objective.latent_weight: 1.0}
