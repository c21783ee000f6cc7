"""The priors that generate training tables. A table is a pure function of (settings, seed, step, position in batch)."""
