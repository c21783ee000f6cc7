"""The built-in mask policies, and the constraints on every mask."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.randomness import Stream
from tabjepa.training.masking import sample_mask, sample_policy
from tabjepa.training.recipe import MaskingSettings


def sample_masks(policy, count=200):
    """Return [count, 100, 12] masks of a table without missing cells."""
    rng = np.random.default_rng(0)
    return np.array([sample_mask(rng, policy, np.zeros((100, 12), bool), MaskingSettings()) for _ in range(count)])


@given(
    policy=st.sampled_from(["cells", "columns", "rectangles", "target"]),
    row_count=st.integers(16, 60),
    column_count=st.integers(2, 12),
    fraction=st.floats(0.001, 0.999),
    missing_rate=st.floats(0, 0.95),
    seed=st.integers(0, 999),
)
def test_mask_is_nonempty_and_hides_no_missing_cell_or_full_column(
    policy, row_count, column_count, fraction, missing_rate, seed
):
    rng = np.random.default_rng(seed)
    missing = rng.random((row_count, column_count)) < missing_rate
    missing[0] = False
    missing[:, -1] = False
    hidden = sample_mask(rng, policy, missing, MaskingSettings(share=fraction, target_share=(fraction, fraction)))
    assert hidden.any()
    assert not (hidden & missing).any()
    assert (~hidden & ~missing).any(axis=0).all()


@pytest.mark.parametrize("policy", ["cells", "columns", "rectangles"])
def test_policy_hides_fifth_of_every_column(policy):
    masks = sample_masks(policy, 600)
    assert masks.mean() == pytest.approx(0.2, abs=0.01)
    np.testing.assert_allclose(masks.mean(axis=(0, 1)), 0.2, atol=0.05)


@pytest.mark.parametrize(("policy", "widths"), [("columns", {3}), ("rectangles", set(range(3, 12)))])
def test_block_policy_hides_same_rows_in_each_selected_column(policy, widths):
    masks = sample_masks(policy)
    for mask in masks:
        np.testing.assert_array_equal(mask, np.outer(mask.any(axis=1), mask.any(axis=0)))
    assert set(masks.any(axis=1).sum(axis=1)) == widths


def test_target_policy_hides_target_in_fifth_to_half_of_rows():
    masks = sample_masks("target")
    assert not masks[..., :-1].any()
    hidden_counts = masks.sum(axis=(1, 2))
    assert 20 <= hidden_counts.min() < 23
    assert 47 < hidden_counts.max() <= 50


def test_policies_are_equally_likely_after_warmup():
    masking = MaskingSettings(policies=("cells", "columns", "rectangles"), warmup_steps=4000)
    assert {sample_policy(masking, Stream(0), step) for step in (1, 4000)} == {"target"}
    counts = Counter(sample_policy(masking, Stream(0), step) for step in range(4001, 5501))
    assert counts == pytest.approx(dict.fromkeys(masking.policies, 500), abs=60)
