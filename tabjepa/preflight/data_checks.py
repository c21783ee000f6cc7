"""Checks that priors and mask policies are deterministic functions of their random generator.

Shapes and values need no check here, since every table and mask is validated whenever it is generated.
"""

import numpy as np

from tabjepa.components.loading import make_component_error, wrap_component_errors
from tabjepa.prior.sampling import BatchKey, make_table
from tabjepa.prior.settings import PriorSettings
from tabjepa.randomness import Stream
from tabjepa.training.recipe import MaskingSettings

TABLE_COUNT = 3
MASK_COUNT = 8
MISSING_FRACTION = 0.05
RANDOMNESS_REQUIREMENT = "It should draw all its randomness from `rng`, and keep no state between calls"


def check_prior(prior: PriorSettings) -> None:
    """Generate tables of each task that `prior` has, at three corners of its range of shapes."""
    min_row_count, max_row_count = prior.rows
    min_feature_count, max_feature_count = prior.features
    corners = [
        (min_row_count, min_feature_count),
        (max_row_count, min_feature_count),
        (min_row_count, max_feature_count),
    ]
    classification_shares = []
    if prior.classification_share < 1:
        classification_shares.append(0.0)
    if prior.classification_share > 0:
        classification_shares.append(1.0)

    for classification_share in classification_shares:
        for row_count, feature_count in corners:
            feature_count = min(feature_count, prior.max_cells // row_count - 1)
            fixed_values = {
                "rows": (row_count, row_count),
                "features": (feature_count, feature_count),
                "classification_share": classification_share,
                "missing_share": 0,
                "shapes": "uniform",
                "shuffle_columns": False,
            }
            _check_tables(prior.model_copy(update=fixed_values))


def _check_tables(prior: PriorSettings) -> None:
    key = BatchKey(prior, Stream(0), 1)
    with wrap_component_errors(prior):
        tables = [make_table(key, index).values for index in range(TABLE_COUNT)]
        repeated_table = make_table(key, 0).values
    if not np.array_equal(tables[0], repeated_table):
        raise make_component_error(
            prior, f"made two different tables from the same generator. {RANDOMNESS_REQUIREMENT}"
        )
    if all(np.array_equal(tables[0][:, :-1], table[:, :-1]) for table in tables):
        raise make_component_error(prior, f"made the same table from different generators. {RANDOMNESS_REQUIREMENT}")


def check_mask_policies(masking: MaskingSettings) -> None:
    """Check that each policy of `masking` is reproducible, and hides at least one cell in a few tables."""
    from tabjepa.training.masking import call_policy, get_policy_spec  # This import is slow.

    for policy in (*masking.policies, masking.warmup_policy):
        spec = get_policy_spec(policy)
        has_hidden_cell = False
        for seed in range(MASK_COUNT):
            shape = (16 + 7 * seed, 2 + seed)
            missing = np.random.default_rng(seed).random(shape) < MISSING_FRACTION
            with wrap_component_errors(spec):
                mask = call_policy(np.random.default_rng(seed), policy, missing, masking)
                repeated_mask = call_policy(np.random.default_rng(seed), policy, missing, masking)
            if not np.array_equal(mask, repeated_mask):
                raise make_component_error(
                    spec, f"made two different masks from the same generator. {RANDOMNESS_REQUIREMENT}"
                )
            has_hidden_cell |= bool((mask & ~missing).any())
        if not has_hidden_cell:
            raise make_component_error(
                spec, f"hid no cell in {MASK_COUNT} tables. It should return True for the cells to hide"
            )
