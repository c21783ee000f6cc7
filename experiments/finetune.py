"""Fine-tune with the default settings on datasets of a suite's `tune` split, and test on a held-out third of each.

Usage: python -m experiments.finetune SUITE
"""

import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split

from tabjepa import TabJEPAClassifier, TabJEPARegressor
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.suites import load_suite
from tabjepa.finetuning.pipeline import LossReduction, finetune_checkpoint
from tabjepa.storage import Location

DATASET_COUNT = 10
MAX_FEATURE_COUNT = 30
MAX_TEST_ROW_COUNT = 2_000
TARGET_COLUMN = "_y"


def select_datasets(suite: str) -> list[Dataset]:
    """Return DATASET_COUNT datasets of the `tune` split, evenly spaced in the order of their row counts."""
    index = pd.read_csv(Path(suite, "index.csv")).query(f"split == 'tune' and features <= {MAX_FEATURE_COUNT}")
    index = index.drop_duplicates("name").sort_values(["rows", "name"])
    selected = index.iloc[np.linspace(0, len(index) - 1, DATASET_COUNT).round().astype(int)]
    datasets = {(dataset.benchmark, dataset.name): dataset for dataset in load_suite(suite)}
    return [datasets[key] for key in zip(selected["benchmark"], selected["name"], strict=True)]


def compute_test_loss(checkpoint: str, task: str, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Return the MSE or the log loss on `test` of an estimator that is fitted on `train`."""
    estimator_class = TabJEPAClassifier if task == "classification" else TabJEPARegressor
    estimator = estimator_class(checkpoint, text=None).fit(train.drop(columns=TARGET_COLUMN), train[TARGET_COLUMN])
    test_features = test.drop(columns=TARGET_COLUMN)
    if task == "regression":
        return mean_squared_error(test[TARGET_COLUMN], estimator.predict(test_features))
    return log_loss(test[TARGET_COLUMN], estimator.predict_proba(test_features), labels=estimator.classes_)


def report_dataset(dataset: Dataset) -> None:
    """Print the change in loss that fine-tuning estimates on its holdout rows, and the change on the test rows."""
    features, target = dataset.load_labeled_frame()
    frame = features.assign(**{TARGET_COLUMN: target})
    strata = target if dataset.task == "classification" else None
    train, test = train_test_split(frame, test_size=1 / 3, random_state=0, stratify=strata)
    test = test[:MAX_TEST_ROW_COUNT]
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint = Location.from_address(temp_directory) / "tuned"
        start_time = time.process_time()
        # The patch keeps weights that fine-tuning would reject, so that they are tested too.
        with mock.patch.object(LossReduction, "is_significant", True):
            reduction = finetune_checkpoint({dataset.name: train}, TARGET_COLUMN, checkpoint, task=dataset.task)
        seconds = time.process_time() - start_time
        original_loss = compute_test_loss("default", dataset.task, train, test)
        finetuned_loss = compute_test_loss(str(checkpoint), dataset.task, train, test)
    decision = "accepted" if reduction.is_significant else "rejected"
    print(
        f"{dataset.name} ({dataset.task}, {len(train)} rows): "
        f"holdout {-reduction.mean:+.1%} ± {reduction.standard_error:.1%}, {decision}; "
        f"test {finetuned_loss / original_loss - 1:+.1%}; {seconds:.0f} s",
        flush=True,
    )


def main(suite: str) -> None:
    for dataset in select_datasets(suite):
        report_dataset(dataset)


if __name__ == "__main__":
    main(sys.argv[1])
