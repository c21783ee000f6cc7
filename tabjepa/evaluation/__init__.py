"""Scoring of models on real datasets: suites, protocols, baselines, metrics and scores files.

`protocols.score_dataset` scores a model from `models.load_model` on a dataset from `suites.load_suite`. The tests that
compare the resulting scores are in `tabjepa.statistics`.
"""
