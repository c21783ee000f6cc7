"""Loading a model for scoring: a checkpoint, a built-in baseline, or scikit-learn estimators by import path."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags

from tabjepa.components.loading import (
    bind_component,
    get_signature,
    load_component,
    make_component_error,
    wrap_component_errors,
)
from tabjepa.components.spec import resolve_components
from tabjepa.errors import ComponentError, InputError
from tabjepa.evaluation.baselines import add_mean_imputer
from tabjepa.evaluation.datasets import TASKS
from tabjepa.evaluation.scoring_settings import SKLEARN_BASELINES, Baseline, ProtocolName, is_checkpoint

EstimatorFactory = Callable[[], Any]


@dataclass(frozen=True)
class ScoringModel:
    """A model in the form in which the protocols score it.

    Attributes:
        estimator_factories: For each task that the model supports, a function that returns an unfitted estimator.
        is_in_context: Whether it is a checkpoint, whose training rows are its context.
        cache_name: Its key in the cache of scores. Only a model whose code is versioned with tabjepa has one.
        weights_sha256: The digest of a checkpoint's weights or of custom code, or an empty string.
        dataset_errors: The exceptions that are recorded as a failure on one dataset. Any other, such as running out of
            GPU memory, aborts the scoring so that it can be retried.
        accepts_frames: Whether the `tabarena` protocol passes it data frames, instead of arrays with ordinal codes.

    """

    estimator_factories: dict[str, EstimatorFactory]
    is_in_context: bool = False
    cache_name: str | None = None
    weights_sha256: str = ""
    dataset_errors: tuple[type[Exception], ...] = (ValueError, ArithmeticError)
    accepts_frames: bool = False


def load_model(
    name: str | Baseline, protocol: ProtocolName, impute: bool = True, trust_code: bool = False
) -> ScoringModel:
    """Load a model for scoring.

    Args:
        name: A baseline, or anything that `Baseline.name` accepts.
        protocol: The protocol, which selects the variant of a built-in baseline and how a checkpoint predicts.
        impute: Whether to impute missing values for a custom estimator that does not accept them.
        trust_code: Whether a checkpoint may run the custom code that it contains.

    Raises:
        InputError: The checkpoint cannot be loaded, or the name does not yield one estimator per task.

    """
    address = name if isinstance(name, str) else name.name
    if is_checkpoint(address):
        is_trusted = trust_code or (isinstance(name, Baseline) and name.trust_code)
        return _load_checkpoint_model(address, protocol, is_trusted)

    try:
        baseline = resolve_components(Baseline.model_validate(name))
        factories_by_spec = [_load_factories(spec, protocol, impute) for spec in baseline.estimator_specs]
    except (ComponentError, ValidationError) as error:
        cause = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error
        raise ComponentError(f"cannot make an estimator from {name}: {cause}") from None

    factories: dict[str, EstimatorFactory] = {}
    for spec_factories in factories_by_spec:
        if factories.keys() & spec_factories.keys():
            raise InputError(f"{name}: a comma joins one classifier and one regressor; score others one at a time")
        factories |= spec_factories
    if name in SKLEARN_BASELINES:
        return ScoringModel(factories, cache_name=str(name))
    return ScoringModel(
        factories,
        weights_sha256=baseline.digest if baseline.sha256 else "",
        dataset_errors=(Exception,),
        accepts_frames=address == "catboost",
    )


def _load_checkpoint_model(address: str, protocol: ProtocolName, trust_code: bool) -> ScoringModel:
    # These import torch, which is slow, and which baselines do not need.
    from tabjepa.inference.ensemble import InContextClassifier, InContextRegressor
    from tabjepa.inference.in_context import prepare_for_inference
    from tabjepa.model.checkpoint import load_checkpoint
    from tabjepa.model.checkpoint_config import locate_checkpoint, read_checkpoint_config

    directory = locate_checkpoint(address)
    network = prepare_for_inference(load_checkpoint(directory, trust_code))
    factories: dict[str, EstimatorFactory]
    if protocol == "tabarena":
        from tabjepa.estimators.classification import TabJEPAClassifier
        from tabjepa.estimators.regression import TabJEPARegressor

        factories = {
            "classification": partial(TabJEPAClassifier, str(directory), trust_code=trust_code),
            "regression": partial(TabJEPARegressor, str(directory), trust_code=trust_code),
        }
    else:
        factories = {
            "classification": partial(InContextClassifier, network),
            "regression": partial(InContextRegressor, network),
        }
    weights_sha256 = read_checkpoint_config(directory).weights_sha256
    return ScoringModel(factories, is_in_context=True, weights_sha256=weights_sha256, accepts_frames=True)


def _load_factories(spec: Baseline, protocol: ProtocolName, impute: bool) -> dict[str, EstimatorFactory]:
    """Return factories by task. A function that takes `task` may support both tasks, and anything else supports one."""
    target = load_component(spec)
    takes_task = not inspect.isclass(target) and "task" in get_signature(target).parameters
    factories: dict[str, EstimatorFactory] = {}
    for requested_task in TASKS if takes_task else [None]:
        arguments = {"task": requested_task, "protocol": protocol} if takes_task else {}
        make_estimator = bind_component(spec, **arguments)
        with wrap_component_errors(spec):
            estimator = make_estimator()
            if takes_task and estimator is None:
                continue
            task = _get_estimator_task(estimator)
            if takes_task and task != requested_task:
                raise make_component_error(spec, f"returned no scikit-learn estimator for {requested_task}")
            if task is None:
                raise make_component_error(spec, "is neither a scikit-learn classifier nor a regressor")
            needs_imputer = spec.is_custom and impute and not get_tags(estimator).input_tags.allow_nan
        factories[task] = partial(_make_seeded_estimator, make_estimator, needs_imputer)
    if not factories:
        raise make_component_error(spec, "returned None for both tasks, but should return a scikit-learn estimator")
    return factories


def _get_estimator_task(estimator: Any) -> str | None:
    if not hasattr(estimator, "__sklearn_tags__"):
        return None
    if is_classifier(estimator):
        return "classification"
    return "regression" if is_regressor(estimator) else None


def _make_seeded_estimator(make_estimator: EstimatorFactory, needs_imputer: bool) -> Any:
    """Create an estimator, and set each `random_state` that is None to 0, so that its scores are reproducible."""
    estimator = make_estimator()
    parameters = estimator.get_params()
    unseeded = [name for name, value in parameters.items() if name.endswith("random_state") and value is None]
    estimator.set_params(**dict.fromkeys(unseeded, 0))
    return add_mean_imputer(estimator) if needs_imputer else estimator
