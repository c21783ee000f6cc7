# A tuned arm, a custom component of each kind, and a built-in network of each family.
extends: tiny.yaml
tuning: {trials: 3}
scoring:
  baselines: [linear, {name: "components.py:make_neighbors", args: {count: 3}, label: neighbors}]
arms:
  ds: false
  tuned:
    optimizer: {name: muon}
    search: {optimizer.args.momentum: [0.1, 0.5, 0.95]}
  components:
    prior: {name: "components.py:sample_table", args: {noise: 0.2}}
    masking: {policies: [cells, {name: "components.py:sample_mask", args: {max_fraction: 0.5}}]}
    objective:
      latent_weight: 1
      terms:
        huber: {name: "components.py:compute_huber_loss", weight: 0.5, args: {delta: 0.5}}
        probe: {name: "components.py:ProbeLoss", weight: 0.25, args: {decay: 0.25}}
    optimizer: {name: "components.py:Momentum", args: {momentum: 0.8}, learning_rate: 0.1}
    model:
      predictor_layers: 1
      block: {name: "components.py:ParallelBlock", args: {gain: 0.5}}
  network:
    model: {name: "components.py:PoolingNetwork", args: {shrinkage: 0.1}}
    optimizer: {name: adamw}
  replica:
    model: {name: replica, class_labels: value, args: {cls_columns: 1}}
    masking: {context_share: [0.4, 0.8], policies: [query_cells]}
