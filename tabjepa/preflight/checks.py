"""Checks of a study's custom components on a few small tables, so that a bug fails in seconds and not on the cluster.

The checks that need torch are imported on demand, since a study of built-in components needs none of them.
"""

import warnings
from collections.abc import Mapping

import numpy as np

from tabjepa.components.loading import describe_value, make_component_error, wrap_component_errors
from tabjepa.components.spec import ComponentSpec, iterate_components
from tabjepa.errors import ComponentError
from tabjepa.evaluation.scoring_settings import Baseline, ProtocolName, is_checkpoint
from tabjepa.preflight.data_checks import check_mask_policies, check_prior
from tabjepa.prior.settings import PriorSettings
from tabjepa.study.specification import Study
from tabjepa.training.recipe import Recipe

BASELINE_ROW_COUNT = 120
BASELINE_FEATURE_COUNT = 8


def run_preflight_checks(study: Study) -> None:
    """Run each component that is custom or has arguments, and check that it keeps to its interface.

    Raises:
        ComponentError: A component failed. The message names its file and line, and what was expected.
    """
    checked_priors: set[PriorSettings] = set()
    for arm, recipe in study.arms.items():
        try:
            for prior in recipe.all_priors:
                if prior not in checked_priors:
                    checked_priors.add(prior)
                    _check_prior_sources(prior)
            _check_recipe(recipe, study.arms)
        except ComponentError as error:
            raise ComponentError(f"{error} (in the arm {arm})") from error.__cause__
    for baseline in study.settings.scoring.baselines:
        if isinstance(baseline, Baseline) and not is_checkpoint(baseline.name):
            check_baseline(baseline, study.settings.scoring.protocol)


def _needs_check(spec: ComponentSpec) -> bool:
    return spec.is_custom or bool(spec.args)


def _check_prior_sources(prior: PriorSettings) -> None:
    """Check each prior of a mixture on its own."""
    for source in prior.sources:
        if _needs_check(source):
            check_prior(prior.model_copy(update={**dict(source), "mix": ()}))


def _check_recipe(recipe: Recipe, arms: Mapping[str, Recipe]) -> None:
    for masking in (recipe.masking, recipe.validation.masking):
        if any(_needs_check(spec) for _, spec in iterate_components(masking)):
            check_mask_policies(masking)

    if recipe.init_from.is_set:
        from tabjepa.preflight.network_checks import check_inherited_weights

        check_inherited_weights(recipe, arms)

    training_settings = (recipe.model, recipe.objective, recipe.optimizer)
    specs = [spec for _, spec in iterate_components(training_settings) if _needs_check(spec)]
    if specs:
        from tabjepa.preflight.training_checks import check_training

        with wrap_component_errors(*specs):
            check_training(recipe, specs)


def check_baseline(baseline: Baseline, protocol: ProtocolName) -> None:
    """Check that `baseline` predicts one finite number per row, for each task that it supports."""
    from tabjepa.evaluation.models import load_model

    features = np.random.default_rng(0).random((BASELINE_ROW_COUNT, BASELINE_FEATURE_COUNT))
    for task, make_estimator in load_model(baseline, protocol).estimator_factories.items():
        target = (features[:, 0] > 0.5).astype(int) if task == "classification" else features[:, 0]
        with wrap_component_errors(baseline), warnings.catch_warnings(action="ignore"):
            predictions = np.asarray(make_estimator().fit(features, target).predict(features))
            if predictions.size != BASELINE_ROW_COUNT or not np.isfinite(predictions).all():
                raise make_component_error(
                    baseline.estimator_specs[0],
                    f"predicted {describe_value(predictions)} for {BASELINE_ROW_COUNT} rows, "
                    "but should give a finite number for each",
                )
