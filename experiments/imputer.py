"""Compare imputers on the regression datasets of a suite.

Usage: python -m experiments.imputer SUITE [JEPA_CHECKPOINT]

A fifth of the cells in up to 256 rows and 12 columns are masked. The error is the RMSE of standardized values.
"""

import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import IterativeImputer, SimpleImputer

from tabjepa import TabJEPAImputer
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.suites import load_suite

MAX_ROW_COUNT = 256
MAX_COLUMN_COUNT = 12
MASKED_FRACTION = 0.2


def compute_imputation_rmse(imputer: Any, dataset: Dataset) -> float:
    """Mask random cells in a sample of `dataset`, and return the RMSE of the values that `imputer` gives them."""
    rng = np.random.default_rng(0)
    values = rng.permutation(np.column_stack(dataset.load_arrays()))[:MAX_ROW_COUNT]
    is_nonconstant = pd.DataFrame(values).nunique().to_numpy() > 1
    values = rng.permutation(values[:, is_nonconstant], axis=1)[:, :MAX_COLUMN_COUNT]
    values = (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)
    is_masked = (rng.random(values.shape) < MASKED_FRACTION) & ~np.isnan(values)
    with warnings.catch_warnings(action="ignore"):
        imputed_values = imputer.fit_transform(np.where(is_masked, np.nan, values))
    return np.sqrt(np.square(imputed_values - values)[is_masked].mean())


def main(suite: str, jepa_checkpoint: str | None = None) -> None:
    baselines = {"mean": SimpleImputer(), "IterativeImputer": IterativeImputer(random_state=0)}
    imputers = baselines | {f"shipped, {method}": TabJEPAImputer(method=method) for method in ("target", "cells")}
    if jepa_checkpoint:
        imputers["jepa, cells"] = TabJEPAImputer(jepa_checkpoint, method="cells")
        for count in (1, 3):
            imputers[f"jepa, latent x{count}"] = TabJEPAImputer(jepa_checkpoint, method="latent", rounds=count)
    datasets = [dataset for dataset in load_suite(suite) if dataset.task == "regression"]
    errors = {
        name: pd.Series([compute_imputation_rmse(imputer, dataset) for dataset in datasets])
        for name, imputer in imputers.items()
    }
    for name, rmse in errors.items():
        wins = ", ".join(f"{baseline} on {(rmse < errors[baseline]).sum()}" for baseline in baselines)
        print(f"{name:20} mean {rmse.mean():.3f}, median {rmse.median():.3f}; of {len(rmse)} datasets it beats {wins}")


if __name__ == "__main__":
    main(*sys.argv[1:])
