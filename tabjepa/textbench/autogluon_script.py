"""Fit AutoGluon and predict, as a script for an interpreter that has AutoGluon but not tabjepa.

Usage: python autogluon_script.py TRAIN_PARQUET TEST_PARQUET PREDICTIONS_NPY LABEL PROBLEM_TYPE TIME_LIMIT_SECONDS

It must not import tabjepa, and must run on every Python version that AutoGluon supports.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def main() -> None:
    """Fit a predictor on the training file, and save its predictions for the test file."""
    from autogluon.tabular import TabularPredictor

    train_path, test_path, predictions_path, label, problem_type, time_limit = sys.argv[1:]
    model_directory = Path(predictions_path).with_name("predictor")
    predictor = TabularPredictor(label, problem_type=problem_type, path=str(model_directory), verbosity=0)
    predictor.fit(pd.read_parquet(train_path), time_limit=int(time_limit))
    predictions = predictor.predict(pd.read_parquet(test_path))
    np.save(predictions_path, predictions.to_numpy(), allow_pickle=False)


if __name__ == "__main__":
    main()
