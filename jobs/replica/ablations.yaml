extends: ../ablations.yaml
base: ../replica.yaml
arms.predictor-read: false
arms.no-block-masks.masking.policies: [query_cells]
