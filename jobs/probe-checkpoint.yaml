# A new value head on the frozen cell embeddings of any checkpoint: --set arms.probe.probe.checkpoint=PATH
extends: paper.yaml

arms:
  ds: false
  jepa: false
  probe: {probe.checkpoint: default}
