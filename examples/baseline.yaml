extends: base.yaml
scoring:
  baselines: [linear, {name: "baseline.py:neighbours", args: {count: 7}, label: neighbours}]
