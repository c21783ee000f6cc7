"""Published data: the paper's 147 datasets with its scores, its authors' training curves, and TabArena's datasets."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml

from tabjepa.errors import InputError
from tabjepa.evaluation.scoring_settings import ProtocolSettings

PUBLISHED_MODELS = ("ds", "jepa", "linear", "histgb")
# In the paper's order, which determines the entry that counts when several benchmarks list the same name.
BENCHMARKS = ("OpenML-CC18", "Grinsztajn", "TabArena")


class TabArenaEntry(NamedTuple):
    """A dataset of TabArena.

    Attributes:
        name: The dataset's name.
        task: "classification" or "regression".
        openml_task_id: The id of the OpenML task that defines its folds.

    """

    name: str
    task: str
    openml_task_id: int


def load_published_scores(model: str) -> pd.DataFrame:
    """Return the paper's scores of one of `PUBLISHED_MODELS`, with the columns of a scores file."""
    if model not in PUBLISHED_MODELS:
        raise InputError(f"the paper has scores of {', '.join(PUBLISHED_MODELS)}, not of {model!r}")
    table = _load_published_table()
    scores = table.assign(score=table[model], protocol="replica", limits=ProtocolSettings().limits)
    return scores.drop(columns=list(PUBLISHED_MODELS))


@cache
def _load_published_table() -> pd.DataFrame:
    rows = []
    for benchmark, datasets in _read_data_file("published.yaml").items():
        for openml_id, (name, class_count, *scores) in datasets.items():
            task = "classification" if class_count else "regression"
            rows.append((benchmark, name, str(openml_id), task, class_count or None, *scores))
    return pd.DataFrame(rows, columns=["benchmark", "dataset", "openml_id", "task", "classes", *PUBLISHED_MODELS])


@cache
def load_tabarena_entries() -> dict[str, TabArenaEntry]:
    """Return TabArena's 51 datasets by OpenML dataset id."""
    return {str(openml_id): TabArenaEntry(*fields) for openml_id, fields in _read_data_file("tabarena.yaml").items()}


def load_published_curve(run_name: str) -> pd.DataFrame | None:
    """Return the authors' validation metrics by step for a run such as "ds on graph", or None if they recorded none."""
    runs = _read_data_file("recorded.yaml")
    return pd.DataFrame(runs[run_name]).set_index("step") if run_name in runs else None


def format_benchmark_name(benchmark: str) -> str:
    """Return a label for our scores on a benchmark's datasets that cannot be mistaken for its official results."""
    return f"tables from {benchmark}" if benchmark.casefold() == "tabarena" else benchmark


def _read_data_file(name: str) -> Any:
    return yaml.safe_load(Path(__file__).with_name(name).read_bytes())
