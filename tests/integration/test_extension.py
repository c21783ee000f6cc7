"""Raising the limits of finished runs, and stages that start from trained weights."""

import json
import shutil
from typing import NamedTuple

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from tabjepa.errors import InputError
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.loading import load_study
from tabjepa.study.submission import preview_study
from tests.released.support import FIXTURE_DIRECTORY
from tests.support.helpers import (
    JEPA_SETTINGS,
    kill_at_write,
    read_all_files,
    run_cli,
    run_local_study,
    write_study_file,
)
from tests.support.outcomes import read_history, read_outcome

RELEASED_STUDY_DIRECTORY = FIXTURE_DIRECTORY / "folder"
COMMON_SETTINGS = {"stop": {"every": 4}, "checkpoints": {"resume_every": 3}, "optimizer": {"learning_rate": 0.03}}
STAGES = {
    "latent": JEPA_SETTINGS | {"objective": {"value_weight": 0, "latent_weight": 1}},
    "value": {"init_from": "latent", "prior": {"rows": [32, 40], "version": 1}, "stop": {"max_steps": 6}},
}


class FinalState(NamedTuple):
    outcome: dict
    result: dict
    scores: str


def read_result(run_directory):
    """Return the run's result without its duration, which is not reproducible."""
    result = json.loads((run_directory / "result.json").read_text())
    del result["seconds"]
    return result


def read_final_state(run_directory):
    scores = (run_directory / "scores.csv").read_text()
    return FinalState(read_outcome(run_directory), read_result(run_directory), scores)


@pytest.fixture(scope="module")
def unextended_state(tmp_path_factory):
    """The final state of a run that had a limit of 13 steps from its start."""
    study_file = write_study_file(tmp_path_factory.mktemp("unextended"), {"a": JEPA_SETTINGS}, COMMON_SETTINGS)
    assert run_local_study(study_file, "stop.max_steps=13").exit_code == 0
    return read_final_state(study_file.parent / "out/a/seed-0")


def test_extended_run_equals_unextended_run_and_keeps_previous_results(unextended_state, tmp_path):
    study_file = write_study_file(tmp_path, {"a": JEPA_SETTINGS}, COMMON_SETTINGS)
    run_directory = tmp_path / "out/a/seed-0"
    states_by_step = {}
    # The run ends between validations, at a resume state, at a validation, and where its FLOP budget runs out.
    for max_steps in (2, 3, 4, 13):
        result = run_local_study(study_file, f"stop={{max_steps: {max_steps}, max_flops: 3e8}}")
        assert result.exit_code == 0, result.stderr
        states_by_step[read_result(run_directory)["steps"]] = read_final_state(run_directory)
    assert read_result(run_directory)["stopped_by"] == "flop_budget"

    result = run_local_study(study_file, "stop.max_steps=13")

    validation_batch_count = 2
    assert f"for {13 - max(states_by_step) + validation_batch_count} requests" in result.stderr
    assert read_final_state(run_directory) == unextended_state
    assert len(states_by_step) == len(json.loads((run_directory / "endings.json").read_text())) == 4
    for step, state in states_by_step.items():
        snapshot_directory = run_directory / f"snapshots/step-{step:09d}"
        assert (snapshot_directory / "model.safetensors").read_bytes() == state.outcome["final"]
        assert (snapshot_directory / "scores.csv").read_text() == state.scores


def test_extension_that_is_killed_while_reopening_or_training_ends_identically(unextended_state, tmp_path):
    study_file = write_study_file(tmp_path, {"a": JEPA_SETTINGS}, COMMON_SETTINGS)
    assert run_local_study(study_file, "stop.max_steps=6").exit_code == 0
    previous_scores = read_final_state(tmp_path / "out/a/seed-0").scores
    for write_count in (1, 2, 4, 5, 6, 8):
        directory = shutil.copytree(tmp_path / "out", tmp_path / str(write_count))
        with kill_at_write(write_count):
            run_local_study(study_file, "stop.max_steps=13", output_directory=directory)
        assert run_local_study(study_file, "stop.max_steps=13", output_directory=directory).exit_code == 0
        assert read_final_state(directory / "a/seed-0") == unextended_state
        assert (directory / "a/seed-0/snapshots/step-000000006/scores.csv").read_text() == previous_scores


def test_run_at_plateau_is_extended_by_higher_patience_but_not_by_higher_step_limit(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}}, stop={"min_gain": 9, "patience": 1, "max_steps": 50})
    assert run_local_study(study_file).exit_code == 0
    original_files = read_all_files(tmp_path / "out/a")

    assert run_local_study(study_file, "stop.max_steps=60").exit_code == 0
    assert read_all_files(tmp_path / "out/a") == original_files

    for name in ("out", "unextended"):
        result = run_local_study(study_file, "stop={max_steps: 60, patience: 3}", output_directory=tmp_path / name)
        assert result.exit_code == 0
    assert read_final_state(tmp_path / "out/a/seed-0") == read_final_state(tmp_path / "unextended/a/seed-0")
    assert read_result(tmp_path / "out/a/seed-0")["steps"] == 8


def test_released_run_without_resume_states_is_extended_from_first_step(tmp_path):
    directory = shutil.copytree(RELEASED_STUDY_DIRECTORY, tmp_path / "out")
    manifest = json.loads((directory / "study.json").read_text())
    del manifest["arms"]["probe"]
    (directory / "study.json").write_text(json.dumps(manifest))
    overrides = ["arms.ds=false", "arms.jepa=false", "arms.probe=false", "stop.max_steps=10"]

    result = run_local_study(FIXTURE_DIRECTORY / "study.yaml", *overrides, output_directory=directory)

    assert result.exit_code == 0, result.stderr
    released_errors = [row["value_mse"] for row in read_history(RELEASED_STUDY_DIRECTORY / "kernel/seed-0")]
    errors = [row["value_mse"] for row in read_history(directory / "kernel/seed-0")]
    assert errors[:-1] == pytest.approx(released_errors, rel=1e-4)
    assert read_result(directory / "kernel/seed-0")["steps"] == 10


def test_lower_limit_and_limit_that_schedule_or_later_stage_depends_on_are_rejected(tmp_path):
    arms = {
        "tied": {"optimizer.decay": "cosine"},
        "free": {"optimizer": {"decay": "cosine", "decay_steps": 6}},
        "first": {},
        "second": {"init_from": "first"},
    }
    study_file = write_study_file(tmp_path, arms)
    assert run_local_study(study_file).exit_code == 0
    original_files = read_all_files(tmp_path / "out")

    for arm, max_steps, expected_message in [
        ("tied", 6, "cosine decay of the learning rate depends on stop.max_steps"),
        ("first", 6, "second starts from"),
        ("free", 2, "stored 4, requested 2"),
    ]:
        result = run_local_study(study_file, f"arms.{arm}.stop.max_steps={max_steps}")
        assert result.exit_code == 2
        assert expected_message in result.stderr
        assert read_all_files(tmp_path / "out") == original_files
    assert run_local_study(study_file, "arms.free.stop.max_steps=6", "arms.second.stop.max_steps=6").exit_code == 0


def test_stage_trains_all_weights_on_new_tables_resumes_and_counts_cost_of_both_stages(tmp_path):
    study_file = write_study_file(tmp_path, STAGES)
    directory = tmp_path / "out"
    assert run_cli("run", study_file, "--local", "--out", directory).exit_code == 0

    with kill_at_write(4, "/value/"):
        run_local_study(study_file, output_directory=tmp_path / "killed")
    assert run_local_study(study_file, output_directory=tmp_path / "killed").exit_code == 0
    assert read_final_state(tmp_path / "killed/value/seed-0") == read_final_state(directory / "value/seed-0")

    first_weights = load_file(directory / "latent/seed-0/final/model.safetensors")
    second_weights = load_file(directory / "value/seed-0/final/model.safetensors")
    assert second_weights.keys() == {name for name in first_weights if not name.startswith("predictor.")}
    assert all(0 < (second_weights[name] - first_weights[name]).abs().max() < 0.02 for name in second_weights)

    cost = pd.read_csv(directory / "_report/cost.csv").set_index("arm")
    total_flops = sum(read_result(directory / arm / "seed-0")["flops"] for arm in STAGES)
    assert list(cost["steps"]) == [4, 10]
    assert cost["FLOPs"]["value"] == pytest.approx(total_flops, rel=0.01)

    draws = {recipe.make_stream(0).make_generator(2).random() for recipe in load_study(study_file).arms.values()}
    assert len(draws) == len(STAGES)


def test_stage_starts_from_checkpoint_and_incompatible_model_is_rejected(tmp_path):
    checkpoint = FIXTURE_DIRECTORY / "checkpoint"
    arm = {"init_from": str(checkpoint), "optimizer.learning_rate": 1e-12, "objective.latent_weight": 1}
    study_file = write_study_file(tmp_path, {"a": arm})

    assert run_local_study(study_file).exit_code == 0

    final_weights = load_file(tmp_path / "out/a/seed-0/final/model.safetensors")
    torch.testing.assert_close(final_weights, load_file(checkpoint / "model.safetensors"))
    assert "do not fit this model" in run_cli("plan", study_file, "--set=arms.a.model.layers=2").stderr
    result = run_cli("plan", study_file, "--set=arms.a.init_from=b")
    assert "neither an arm listed before a nor a checkpoint" in result.stderr


def test_directory_of_first_edition_continues_with_former_values(tmp_path):
    run_local_study(write_study_file(tmp_path, {"a": {}}))
    manifest_file = tmp_path / "out/study.json"
    manifest = json.loads(manifest_file.read_text())
    del manifest["edition"]
    manifest_file.write_text(json.dumps(manifest))
    former_values = {"seeds": [0], "stop.max_steps": 4}
    study_file = write_study_file(tmp_path, {"a": {}}, seeds=[0, 1], stop={"max_steps": 2}, formerly=former_values)

    for name in ("out", "out", "new"):
        result = run_local_study(study_file, output_directory=tmp_path / name)
        assert result.exit_code == 0, result.stderr

    assert len(list(tmp_path.glob("out/a/*/scores.csv"))) == 1
    assert len(list(tmp_path.glob("new/a/*/scores.csv"))) == 2
    modified_study = load_study(study_file).with_seeds([3])
    with pytest.raises(InputError, match="changed since it was loaded"):
        preview_study(modified_study, StudyDirectory(Location.from_address(tmp_path / "out")))
