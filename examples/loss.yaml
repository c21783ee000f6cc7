extends: base.yaml
arms:
  own-loss:
    objective:
      terms: {distance: {name: "loss.py:distance", weight: 0.5, args: {delta: 0.5}}}
