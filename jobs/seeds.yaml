# The paper's comparison, with enough seeds for a conclusion about the recipes and not about two runs.
extends: paper.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
contrast: {a: jepa, b: ds}
