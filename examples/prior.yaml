extends: base.yaml
arms:
  own-prior:
    prior: {name: "prior.py:table", args: {rules: 4}}
