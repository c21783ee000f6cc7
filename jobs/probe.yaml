# A new value head on the frozen cell embeddings of each arm. If --out already holds those arms, only the probes train.
extends: paper.yaml
seeds: [0, 1, 2]
contrast: {a: probe-jepa, b: probe-ds}

arms:
  probe-ds: {like: ds, probe.arm: ds}
  probe-jepa: {like: ds, probe.arm: jepa}
