# A search that is interrupted after its first round.
extends: tiny.yaml
stop: {max_steps: 8}
tuning: {trials: 4}
search: {optimizer.learning_rate: {low: 1.0e-3, high: 0.1, log: true}}
