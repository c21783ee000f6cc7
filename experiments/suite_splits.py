"""Average scores by the `split` column of a suite's index. Settings are chosen on `tune`, and reported on `test`."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tabjepa.evaluation.scores import KEY_COLUMNS, compute_mean_scores, read_user_scores


def compute_split_means(score_files: Sequence[Path], suite_directory: Path) -> dict[str, dict[str, float]]:
    """Return each metric's mean over `score_files`, for the datasets of `test` and for `all`.

    If the index has no `split` column, every dataset belongs to `test`.
    """
    index = pd.read_csv(suite_directory / "index.csv").rename(columns={"name": "dataset"})
    scores = pd.concat(read_user_scores(file) for file in score_files)
    test_scores = scores
    if "split" in index:
        test_scores = scores.merge(index.loc[index["split"] == "test", KEY_COLUMNS])
    return {"test": compute_mean_scores(test_scores), "all": compute_mean_scores(scores)}


def format_split_means(score_files: Sequence[Path], suite_directory: Path) -> str:
    """Return the accuracy and R² of `compute_split_means` as one line."""
    return "; ".join(
        f"{split}: accuracy {means['accuracy']:.3f}, R² {means['r2']:.3f}"
        for split, means in compute_split_means(score_files, suite_directory).items()
    )
