"""Checkpoints that an earlier release wrote or shipped predict as they did."""

import pytest

from tests.released.observations import observe_checkpoint
from tests.released.support import FIXTURE_DIRECTORY, assert_matches, read_expected

TOLERANCE = 1e-4


@pytest.mark.parametrize("path", read_expected("708e0a1")["checkpoints"])
def test_stored_checkpoint_predicts_as_recorded(get_stored_directory, path):
    observed = observe_checkpoint(get_stored_directory("708e0a1") / path)
    assert_matches(observed, read_expected("708e0a1")["checkpoints"][path], TOLERANCE)


def test_checkpoint_whose_head_reads_predictor_predicts_as_recorded():
    observed = observe_checkpoint(FIXTURE_DIRECTORY / "checkpoint")
    assert_matches(observed, read_expected("708e0a1")["uncompressed_checkpoint"], TOLERANCE)


@pytest.mark.parametrize(("commit", "name"), [("708e0a1", "default-1"), ("02389b7", "default-2")])
def test_shipped_checkpoint_predicts_as_recorded(commit, name):
    assert_matches(observe_checkpoint(name), read_expected(commit)["shipped_checkpoints"][name], TOLERANCE)
