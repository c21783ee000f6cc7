extends: base.yaml
arms:
  own-optimizer:
    optimizer: {name: "optimizer.py:Signum", args: {momentum: 0.8}, learning_rate: 1.0e-3, decay: cosine}
