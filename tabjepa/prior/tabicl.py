"""Adapters for TabICL's priors: version 2's graph SCM (`graph`), and version 1's MLP and tree SCMs (`mixed`).

They draw from the global generators, so they must never share a process with another thread that does.
"""

import contextlib
import random
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from tabicl.prior import _dataset as upstream
from tabicl.prior.graph_lib import _dataset as graph_dataset
from threadpoolctl import ThreadpoolController

from tabjepa.errors import RunError
from tabjepa.prior.table import MIN_MEAN_ROWS_PER_CLASS, takes_limits

# TabICL's own loop retries without a limit.
MAX_ATTEMPT_COUNT = 500
# The label that TabICL returns for a table that it failed to generate.
FAILURE_LABEL = -100
MIXED_BINARY_PROBABILITY = 0.5
FILTERED_CONFIG = upstream.PriorConfig(filter_unpredictable_graphs=True, filter_unpredictable_datasets=True)

# That module iterates over one set of strings, whose order would depend on PYTHONHASHSEED.
graph_dataset.set = lambda names: sorted(set(names))


@takes_limits
def sample_graph_table(
    rng: np.random.Generator, rows: int, features: int, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample features [rows, at most `features`] and a target [rows] from the graph SCM, with both of its filters."""
    return _sample_table("graph", rng, rows, features, classes)


@takes_limits
def sample_mixed_table(
    rng: np.random.Generator, rows: int, features: int, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample features [rows, at most `features`] and a target [rows] from the MLP SCM or the tree SCM."""
    return _sample_table("mixed", rng, rows, features, classes)


def _sample_table(
    name: Literal["graph", "mixed"], rng: np.random.Generator, row_count: int, feature_count: int, max_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a usable table, which is regression if `max_classes` is 0. Constant columns are dropped, not padded."""
    is_classification = max_classes > 0
    with _seed_global_generators(int(rng.integers(2**32))):
        # TabICL's check requires each class in both halves of the table, which takes a few rows per class.
        max_classes = max(2, min(max_classes, row_count // MIN_MEAN_ROWS_PER_CLASS))
        class_count = int(rng.integers(2, max_classes, endpoint=True))
        if name == "mixed" and rng.random() < MIXED_BINARY_PROBABILITY:
            class_count = 2
        arguments = {
            "regression": not is_classification,
            "seq_len": row_count,
            "num_features": feature_count,
            "max_features": feature_count,
            "num_classes": class_count if is_classification else None,
            "device": "cpu",
        }
        for _ in range(MAX_ATTEMPT_COUNT):
            features, target = _run_graph_scm(arguments) if name == "graph" else _run_mixed_scm(arguments)
            features = features[:, (features != features[0]).any(dim=0)]
            if not _is_usable(features, target, is_classification):
                continue
            if name == "graph" and upstream.should_filter(
                features, target, FILTERED_CONFIG, is_classif=is_classification
            ):
                continue
            return features.numpy(), target.numpy()
    raise RunError(
        f"the {name} prior generated no usable table in {MAX_ATTEMPT_COUNT} attempts "
        f"({row_count} rows, {feature_count} features)"
    )


def _run_graph_scm(arguments: dict[str, Any]) -> Any:
    return upstream.GraphSCM(config=FILTERED_CONFIG, **arguments)()


def _run_mixed_scm(arguments: dict[str, Any]) -> Any:
    prior = upstream.SCMPrior(prior_type="mix_scm")
    sampled = {name: value() if callable(value) else value for name, value in prior.hp_sampling().items()}
    parameters = {**prior.fixed_hp, **sampled, **arguments}
    scm_class = upstream.MLPSCM if prior.get_prior() == "mlp_scm" else upstream.TreeSCM
    postprocess = upstream.Reg2Cls(parameters)
    return postprocess(*scm_class(**parameters)())


def _is_usable(features: torch.Tensor, target: torch.Tensor, is_classification: bool) -> bool:
    if not features.shape[1] or not features.isfinite().all() or not target.isfinite().all():
        return False
    if (target == FAILURE_LABEL).any() or (target == target[0]).all():
        return False
    return not is_classification or upstream.Prior.cls_sanity_check(features[None], target[None], len(target) // 2)


@contextlib.contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and use one thread. All are restored on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    thread_count = torch.get_num_threads()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            _get_thread_pools().limit(limits=1),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.set_num_threads(1)
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(thread_count)


@cache
def _get_thread_pools() -> ThreadpoolController:
    """Return a controller that is created after TabICL's libraries are loaded, so that it includes their pools."""
    return ThreadpoolController()
