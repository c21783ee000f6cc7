extends: base.yaml
arms:
  own-block:
    model: {block: {name: "block.py:ParallelBlock", args: {dropout: 0.1}}}
