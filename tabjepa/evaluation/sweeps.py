"""Robustness sweeps: a model's scores with shorter contexts, noise and missing values.

Every model gets the same perturbed data.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.models import ScoringModel
from tabjepa.evaluation.protocols import SplitData, score_variants
from tabjepa.evaluation.scores import ScoresRow
from tabjepa.evaluation.scoring_settings import ProtocolSettings


def _truncate_context(data: SplitData, row_count: float, _: np.random.Generator) -> SplitData:
    rows = slice(int(row_count))
    return replace(data, train_features=data.train_features[rows], train_target=data.train_target[rows])


def _add_feature_noise(data: SplitData, relative_std: float, rng: np.random.Generator) -> SplitData:
    noise_std = relative_std * np.nan_to_num(np.nanstd(data.train_features, axis=0))
    train_noise = noise_std * rng.standard_normal(data.train_features.shape)
    test_noise = noise_std * rng.standard_normal(data.test_features.shape)
    return replace(
        data, train_features=data.train_features + train_noise, test_features=data.test_features + test_noise
    )


def _add_label_noise(data: SplitData, fraction: float, rng: np.random.Generator) -> SplitData:
    """Give a fraction of the training rows the target of a random other row. Test rows are unchanged."""
    is_replaced = rng.random(len(data.train_target)) < fraction
    return replace(data, train_target=np.where(is_replaced, rng.permutation(data.train_target), data.train_target))


def _add_missing_values(data: SplitData, fraction: float, rng: np.random.Generator) -> SplitData:
    train_features = np.where(rng.random(data.train_features.shape) < fraction, np.nan, data.train_features)
    test_features = np.where(rng.random(data.test_features.shape) < fraction, np.nan, data.test_features)
    return replace(data, train_features=train_features, test_features=test_features)


@dataclass(frozen=True)
class Sweep:
    """One kind of perturbation.

    Attributes:
        label: The axis label for its levels.
        perturb: Applies it to a split, given a level and a random generator.
        levels: The levels to score, in addition to the original data.

    """

    label: str
    perturb: Callable[[SplitData, float, np.random.Generator], SplitData]
    levels: tuple[float, ...]


SWEEPS = {
    "context": Sweep("context rows", _truncate_context, tuple(16 * 2**power for power in range(10))),
    "feature_noise": Sweep("noise std / feature std", _add_feature_noise, (0.25, 0.5, 1.0)),
    "label_noise": Sweep("fraction of labels replaced", _add_label_noise, (0.1, 0.25, 0.5)),
    "missing": Sweep("fraction of cells missing", _add_missing_values, (0.1, 0.25, 0.5)),
}


def sweep_dataset(model: ScoringModel, dataset: Dataset, protocol: ProtocolSettings) -> Iterator[ScoresRow]:
    """Score `model` on `dataset` at every level of every sweep.

    Yields:
        Rows of a scores file, with the additional columns `sweep` and `level`. The original data appears in each sweep:
        at the level `protocol.rows` for `context`, and at the level 0 for the others.

    """
    points = [
        (name, level)
        for name, sweep in SWEEPS.items()
        for level in sweep.levels
        if name != "context" or level < protocol.rows
    ]
    transforms = [partial(_perturb_split, SWEEPS[name], level) for name, level in points]
    original_row, *perturbed_rows = score_variants(model, dataset, protocol, [None, *transforms])
    for name in SWEEPS:
        yield {"sweep": name, "level": protocol.rows if name == "context" else 0, **original_row}
    for (name, level), row in zip(points, perturbed_rows, strict=True):
        yield {"sweep": name, "level": level, **row}


def _perturb_split(sweep: Sweep, level: float, data: SplitData) -> SplitData:
    # All levels share a seed, so that a stronger perturbation includes the weaker ones.
    return sweep.perturb(data, level, np.random.default_rng(data.split_index))
