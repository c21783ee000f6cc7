# Adds seeds to the primary contrast in a finished study directory of plateau.yaml, until the verdict is conclusive.
extends: plateau.yaml

verdict: {most_seeds: 16}

arms: {ds: false, ds-slower: false, latent-only: false, two-stage: false}
