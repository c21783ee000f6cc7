"""A failure here means that results have changed. Record new pins only if that is the purpose of the change."""

import numpy as np
import pytest

from tests.pinned.record import PRIOR_VERSIONS, STUDY_BY_ARM, compute_prior_digest, measure_curves, read_pins


@pytest.mark.parametrize("arm", STUDY_BY_ARM)
def test_arm_matches_pinned_curves(arm):
    curves = measure_curves(arm)
    for metric, expected in read_pins("curves")[arm].items():
        assert curves[metric] == pytest.approx(expected, rel=1e-3), metric


@pytest.mark.parametrize("prior_version", PRIOR_VERSIONS)
def test_prior_version_matches_pinned_digest(prior_version):
    actual = compute_prior_digest(prior_version)
    expected = read_pins("priors")[prior_version]
    assert actual["layout"] == expected["layout"]
    is_changed = np.abs(np.subtract(actual["values"], expected["values"])) > 1e-4
    # TabICL's generators break ties by rounding errors, so another processor changes some cells of a few tables.
    assert is_changed.mean() <= (0 if prior_version.startswith("scm") else 0.25)
