"""Reconciliation on values alone: no test here creates a study directory."""

from dataclasses import replace
from unittest import mock

import pytest

from tabjepa.errors import InputError
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.loading import load_study
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.reconciliation import StoredState, StudyMismatchError, reconcile_study

IGNORED_MODEL_KEY = "arms.ds.model.blend=false"


@pytest.fixture
def make_stored_state(tmp_path):
    """Return a function that gives the state of a new directory after a first submission of a study."""

    def make_state(study):
        manifest = StudyManifest(id="0" * 32, name=study.settings.name, scoring=study.settings.scoring, arms={})
        empty = StoredState(StudyDirectory(Location.from_address(tmp_path / "absent")), manifest)
        return replace(empty, manifest=reconcile_study(study, empty).manifest)

    return make_state


def test_reconcile_adds_seeds_and_arms_and_marks_omitted_arms_without_storage_access(make_stored_state):
    stored = make_stored_state(load_study("smoke"))
    original_manifest = stored.manifest.model_dump()
    requested = load_study("smoke", ["seeds=[1]", "arms.jepa=false", "arms.new={}"])

    with mock.patch.object(Location, "filesystem", new_callable=mock.PropertyMock, side_effect=AssertionError):
        manifest = reconcile_study(requested, stored).manifest

    assert {arm: record.seeds for arm, record in manifest.arms.items()} == {"ds": (0, 1), "jepa": (0,), "new": (1,)}
    assert manifest.active_arms == ["ds", "new"]
    assert stored.manifest.model_dump() == original_manifest
    assert not stored.directory.root.exists()


def test_derived_settings_follow_first_stored_arm_and_reconcile_is_idempotent(make_stored_state):
    arms = {"wide": {"prior.features": [9, 9]}, "narrow": {}}
    stored = make_stored_state(load_study({"arms": arms}))
    requested = load_study({"arms": {"narrow": {}, "new": {}}})
    assert requested.arms["narrow"].validation_prior.features != (9, 9)

    reconciliation = reconcile_study(requested, stored)

    assert [recipe.validation_prior.features for recipe in reconciliation.study.arms.values()] == [(9, 9), (9, 9)]
    assert reconcile_study(reconciliation.study, stored) == reconciliation


def test_changed_setting_is_rejected_with_stored_and_requested_values(make_stored_state):
    stored = make_stored_state(load_study("smoke"))
    with pytest.raises(StudyMismatchError, match="Choose another --out") as raised:
        reconcile_study(load_study("smoke", ["arms.ds.model.width=64"]), stored)
    assert raised.value.problem.endswith("arms.ds.model.width: stored 32, requested 64")


@pytest.mark.parametrize(("scored_models", "is_primary"), [({"ds"}, True), ({"ds", "jepa"}, False)])
def test_contrast_is_primary_only_if_named_before_both_arms_are_scored(make_stored_state, scored_models, is_primary):
    stored = replace(make_stored_state(load_study("smoke")), scored_models=frozenset(scored_models))
    manifest = reconcile_study(load_study("smoke", ["contrast={a: jepa, b: ds}"]), stored).manifest
    assert (manifest.primary_contrast is not None) == is_primary


def test_key_that_model_family_ignores_is_accepted_only_in_stored_arm(make_stored_state):
    study = load_study("smoke", [IGNORED_MODEL_KEY])
    with pytest.raises(InputError, match=r"blend.*\(in the arm ds\)"):
        make_stored_state(study)

    with mock.patch("tabjepa.study.reconciliation.validate_model_keys"):  # Earlier releases had no such check.
        stored = make_stored_state(study)
    assert reconcile_study(study, stored).study == study
