"""Experiments on quality, statistics and faults. Run each from the repository root: `python -m experiments.NAME`."""
