# One arm for each type of custom component, and a custom baseline.
extends: baseline.yaml
arms:
  own-prior: {prior: {name: "prior.py:table", args: {rules: 4}}}
  own-mask: {masking.policies: [cells, {name: "mask.py:gappy_rows", args: {rows: 0.4}}]}
  own-loss: {objective.terms.distance: {name: "loss.py:distance", weight: 0.5, args: {delta: 0.5}}}
  own-optimizer: {optimizer: {name: "optimizer.py:Signum", args: {momentum: 0.8}, learning_rate: 1.0e-3, decay: cosine}}
  own-block: {model.block: {name: "block.py:ParallelBlock", args: {dropout: 0.1}}}
  own-network: {model.name: "network.py:Nano"}
