extends: ../two-stage.yaml
base: ../small.yaml
arms.latent-only.stop.max_steps: 1000
