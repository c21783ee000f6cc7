# A checkpoint of each built-in network that the first estimators could load.
extends: tiny.yaml
arms:
  jepa:
    model: {predictor_layers: 1}
    objective: {latent_weight: 1}
  kernel:
    model: {group: 2, kernels: [additive, gaussian, laplace], support: 6}
    masking: {policies: [target]}
