"""The identities and fingerprints of runs."""

import pytest

from tabjepa.study.loading import load_study
from tabjepa.study.specification import RunId, format_trial_arm


def compute_fingerprint(*overrides):
    return load_study("smoke", overrides).runs[0].fingerprint


def test_fingerprint_ignores_settings_that_do_not_affect_weights():
    fingerprint = compute_fingerprint()
    assert fingerprint == compute_fingerprint("seeds=[0, 1]", "workers=2", "compute.threads=2", "cache.gigabytes=0")
    assert fingerprint == compute_fingerprint("stop={max_steps: 31, patience: 9, every: 3}", "validation.batches=5")
    assert fingerprint == compute_fingerprint("cluster.reuse_processes=true")


def test_fingerprint_covers_settings_that_affect_weights():
    overrides = ["seeds=[1]", "optimizer.decay=cosine", "prior.name=graph", "init_seed_offset=1", "precision=fp32"]
    assert len({compute_fingerprint(), *map(compute_fingerprint, overrides)}) == 6
    decay = "optimizer.decay=linear"
    assert compute_fingerprint(decay) != compute_fingerprint(decay, "stop.max_steps=31")


@pytest.mark.parametrize(
    ("arm", "base_arm", "trial_index"),
    [("a", "a", None), ("seed-1", "seed-1", None), (format_trial_arm("a", 0), "a", 0), ("a-0_1.12", "a-0_1", 12)],
)
def test_run_id_round_trips_and_identifies_trials(arm, base_arm, trial_index):
    run_id = RunId(arm, 7)
    assert str(run_id) == f"{arm}/seed-7"
    assert RunId.from_name(str(run_id)) == run_id
    assert (run_id.base_arm, run_id.trial_index) == (base_arm, trial_index)


@pytest.mark.parametrize("text", ["a", "a/seed-", "/seed-1", "a/seed-1/final"])
def test_malformed_run_id_is_rejected(text):
    with pytest.raises(ValueError, match="is not of the form ARM/seed-N"):
        RunId.from_name(text)
