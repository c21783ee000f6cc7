"""The benchmark's grid of datasets, embedders, reducers, models and folds, and the jobs that compute it."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from tabjepa.settings import Integer, Settings
from tabjepa.textbench.datasets import FoldSplit, LabeledTable, TrainTestPair
from tabjepa.textbench.models import open_text_model

# In place of an embedder's name: the text columns are dropped.
NO_TEXT = "none"
# In place of an embedder's name: the model gets the unencoded table.
RAW_TEXT = "raw"
MAX_ERROR_CHARACTERS = 300


class GridSettings(Settings):
    """The settings that all results in a benchmark directory share.

    Attributes:
        folds: The number of cross-validation folds.
        rows: The maximum number of rows that are sampled from each dataset.
        features: The budget of structured and text features together.
    """

    folds: Annotated[Integer, Field(ge=2, le=100)] = 5
    rows: Annotated[Integer, Field(ge=20, le=1_000_000)] = 3_000
    features: Annotated[Integer, Field(ge=1, le=512)] = 300


class GridCell(NamedTuple):
    """The coordinates of one score. The field names and their order are stored in benchmark directories.

    Attributes:
        dataset: The dataset's name.
        embedder: An embedder's name, `NO_TEXT` or `RAW_TEXT`.
        reducer: A reducer's name or `NO_REDUCER`. Empty if there is no embedder.
        model: The model's name.
        fold: The index of the fold.
    """

    dataset: str
    embedder: str
    reducer: str
    model: str
    fold: int


@dataclass(frozen=True)
class CellResult:
    """The score of a grid cell, or the cause of its failure.

    Attributes:
        cell: The cell's coordinates.
        task: "classification" or "regression".
        score: The accuracy or R², or None after a failure.
        error: The exception's type and message after a failure, and otherwise empty.
        seconds: The wall time of the model, without embedding and reduction.
    """

    cell: GridCell
    task: str
    score: float | None = None
    error: str = ""
    seconds: float = 0.0

    @classmethod
    def from_exception(cls, cell: GridCell, task: str, exception: BaseException) -> Self:
        """Record a failure as one line of at most `MAX_ERROR_CHARACTERS`."""
        message = " ".join(f"{type(exception).__name__}: {exception}".split())
        return cls(cell, task, error=message[:MAX_ERROR_CHARACTERS])


@dataclass(frozen=True)
class BenchmarkJob:
    """The cells of one dataset, fold and embedder, which share their embeddings.

    Attributes:
        split: The fold, including its table.
        cells: The cells to compute.
        feature_budget: The budget of structured and text features together.
        model_addresses: The address to open for each model whose name does not determine it.
        autogluon_python: The absolute path of AutoGluon's interpreter, which must exist on the node that runs the job.
    """

    split: FoldSplit
    cells: list[GridCell]
    feature_budget: int
    model_addresses: Mapping[str, str] = field(default_factory=dict)
    autogluon_python: str | None = None

    def run_cells(self) -> Iterator[CellResult]:
        """Yield the result of each cell. A cell that raises is reported as failed, and the others continue."""
        split = replace(self.split)  # A copy, so that its cached features are freed when the job ends.
        embedder = self.cells[0].embedder
        get_embeddings = cache(split.embed_text)

        @cache
        def get_features(reducer: str) -> TrainTestPair:
            if embedder == NO_TEXT:
                return split.structured_features
            if embedder == RAW_TEXT:
                return split.frames
            return split.combine_features(get_embeddings(embedder), reducer, self.feature_budget)

        for cell in self.cells:
            try:
                model = open_text_model(self.model_addresses.get(cell.model, cell.model), self.autogluon_python)
                features = get_features(cell.reducer)
                start_time = time.perf_counter()
                score = model.compute_score(split, features)
                result = CellResult(cell, split.table.task, score, seconds=time.perf_counter() - start_time)
            except Exception as error:  # Third-party estimators raise many exception types.
                result = CellResult.from_exception(cell, split.table.task, error)
            yield result


def plan_jobs(
    tables: Sequence[LabeledTable],
    embedders: Sequence[str],
    reducers: Sequence[str],
    models: Sequence[str],
    settings: GridSettings,
    completed_cells: set[GridCell],
    autogluon_python: str | None = None,
) -> list[BenchmarkJob]:
    """Return the jobs for all cells of the grid that are not in `completed_cells`.

    The grid always includes `NO_TEXT`, which is the baseline of the gain from text. `RAW_TEXT` is combined only with
    the models that accept it.
    """
    raw_text_models = [model for model in models if open_text_model(model, autogluon_python).accepts_raw_text]
    jobs = []
    for table, embedder in itertools.product(tables, dict.fromkeys([NO_TEXT, *embedders])):
        applicable_reducers = [""] if embedder in (NO_TEXT, RAW_TEXT) else reducers
        applicable_models = raw_text_models if embedder == RAW_TEXT else models
        combinations = list(dict.fromkeys(itertools.product(applicable_reducers, applicable_models)))
        for fold, split in enumerate(table.iterate_folds(settings.folds)):
            cells = [GridCell(table.name, embedder, reducer, model, fold) for reducer, model in combinations]
            pending_cells = [cell for cell in cells if cell not in completed_cells]
            if pending_cells:
                jobs.append(BenchmarkJob(split, pending_cells, settings.features, autogluon_python=autogluon_python))
    return jobs
