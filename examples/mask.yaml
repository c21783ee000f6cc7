extends: base.yaml
arms:
  own-mask:
    masking: {policies: [cells, {name: "mask.py:gappy_rows", args: {rows: 0.4}}]}
