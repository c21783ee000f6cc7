extends: base.yaml
arms:
  own-network:
    model: {name: "network.py:Nano"}
