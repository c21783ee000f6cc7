"""Work that was started from the checkpoint `default` keeps its weights when a release ships a new default."""

import json
import shutil

import pandas as pd
import pytest
import torch

from tabjepa.model import checkpoint_config
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.model.checkpoint_config import SHIPPED_CHECKPOINTS, read_checkpoint_config
from tabjepa.study.loading import load_study
from tabjepa.training.learner import Learner
from tests.released.recording.tables import write_text_suite
from tests.released.support import FIXTURE_DIRECTORY
from tests.support.helpers import SINGLE_PROCESS, make_micro_batches, run_cli, run_local_study, write_study_file


def ship_new_default(monkeypatch):
    monkeypatch.setitem(SHIPPED_CHECKPOINTS, "default-99", FIXTURE_DIRECTORY / "checkpoint")
    monkeypatch.setattr(checkpoint_config, "DEFAULT_CHECKPOINT_DIRECTORY", FIXTURE_DIRECTORY / "checkpoint")


@pytest.mark.parametrize("arm", [{"probe.checkpoint": "default"}, {"init_from": "default"}])
def test_stored_arm_keeps_earlier_default(tmp_path, monkeypatch, arm):
    earlier_default = read_checkpoint_config("default")
    assert run_local_study(write_study_file(tmp_path, {"old": arm})).exit_code == 0
    ship_new_default(monkeypatch)
    new_default = read_checkpoint_config("default")
    assert new_default.model.width != earlier_default.model.width
    shutil.rmtree(tmp_path / "out/_probed")

    result = run_local_study(write_study_file(tmp_path, {"old": arm, "new": arm}), "seeds=[0, 1]")

    assert result.exit_code == 0, result.stderr
    for arm_name, expected in (("old", earlier_default), ("new", new_default)):
        final = read_checkpoint_config(tmp_path / "out" / arm_name / "seed-1/final")
        assert final.model.width == expected.model.width
        assert expected.weights_sha256 in json.dumps(final.training)


def test_stored_text_benchmark_keeps_earlier_default(tmp_path, monkeypatch):
    write_text_suite(tmp_path / "suite")
    output_directory = tmp_path / "out"
    command = ["text", "benchmark", "--local", "--suite", tmp_path / "suite", "--out", output_directory]
    command += ["--folds=2", "--embedder=none", "--model=default"]
    assert run_cli(*command).exit_code == 0
    expected_scores = pd.read_csv(output_directory / "scores.csv")["score"].tolist()
    shutil.rmtree(output_directory / "cells")
    ship_new_default(monkeypatch)

    assert run_cli(*command).exit_code == 0

    assert pd.read_csv(output_directory / "scores.csv")["score"].tolist() == expected_scores


def test_stage_that_adds_learned_features_starts_with_same_predictions(tmp_path):
    arm = {"init_from": "default-1", "model.learned_features": True}
    recipe = load_study(write_study_file(tmp_path, {"arm": arm})).arms["arm"]
    (batch,) = make_micro_batches(recipe, policy="target")
    original = load_checkpoint("default-1")

    extended = Learner(recipe, 0, SINGLE_PROCESS, original).network

    expected = original(batch.cells, batch.read).softmax(dim=-1)
    torch.testing.assert_close(extended(batch.cells, batch.read).softmax(dim=-1), expected, atol=5e-3, rtol=0)
    assert "encoder.knot.weight" in extended.state_dict()
