# Five ablations of `jepa`, each without one element of its recipe. No contrast is primary, so Holm's correction
# covers all of them.
extends: paper.yaml
seeds: [0, 1, 2, 3, 4, 5]

arms:
  ds: false
  no-difference: {like: jepa, objective.latent_target: full}
  no-mask-tokens: {like: jepa, model.mask_tokens: false}
  no-context-split: {like: jepa, model.context_split: false}
  no-block-masks: {like: jepa, masking.policies: [cells]}
  no-warm-up: {like: jepa, masking.warmup_steps: 0}
