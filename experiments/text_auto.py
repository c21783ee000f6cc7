"""Compare the estimators' ways to handle text columns, with the shipped checkpoint.

Usage: python -m experiments.text_auto SUITE [FOLD_COUNT]
"""

import sys
import time

import pandas as pd

from tabjepa import TabJEPAClassifier, TabJEPARegressor
from tabjepa.evaluation.suites import load_suite
from tabjepa.textbench.datasets import LabeledTable
from tabjepa.textbench.grid import GridSettings

DEFAULT_FOLD_COUNT = 5


def report_table(table: LabeledTable, fold_count: int) -> None:
    """Print each method's cross-validated score, and the cost and the choices of `text="auto"`."""
    estimator_class = TabJEPAClassifier if table.task == "classification" else TabJEPARegressor
    rows = []
    selected_embedders = []
    for split in table.iterate_folds(fold_count):
        train_frame, test_frame = split.frames
        train_target, test_target = split.targets
        auto_estimator = estimator_class(text="auto")
        methods = {
            "dropped": (estimator_class(text=None), train_frame.drop(columns=table.text_columns)),
            "as categories": (estimator_class(text=None), train_frame),
            "default": (estimator_class(), train_frame),
            "auto": (auto_estimator, train_frame),
        }
        for method, (estimator, frame) in methods.items():
            start_time = time.process_time()
            score = estimator.fit(frame, train_target).score(test_frame, test_target)
            rows.append({"method": method, "score": score, "seconds": time.process_time() - start_time})
        selected_embedders.append(str(auto_estimator.text_embedder_))
    by_method = pd.DataFrame(rows).groupby("method", sort=False)
    summary = "; ".join(f"{method} {scores.mean():.3f} ± {scores.std():.3f}" for method, scores in by_method["score"])
    seconds = by_method["seconds"].sum()
    print(
        f"{table.name}: {summary}; auto took {seconds['auto'] / seconds['default']:.1f} times as long as default, "
        f"and selected {' '.join(selected_embedders)}",
        flush=True,
    )


def main(suite: str, fold_count: int = DEFAULT_FOLD_COUNT) -> None:
    for dataset in load_suite(suite):
        report_table(LabeledTable.from_dataset(dataset, GridSettings().rows), fold_count)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
