import doctest
import json
import subprocess
import sys
from unittest import mock

import pandas as pd
import pytest
import torch
import yaml

import tabjepa
from tabjepa.api import studies
from tests.support.helpers import SMOKE_STUDY, run_local_study, write_study_file


@pytest.fixture(autouse=True)
def _skip_report_figures(monkeypatch):
    monkeypatch.setattr("tabjepa.report.page.build_sections", lambda _: {})


def list_fingerprints(study):
    return {run.name: run.fingerprint for run in study.runs}


def test_dict_file_and_bundled_name_load_the_same_study():
    expected = list_fingerprints(tabjepa.load_study("smoke", ["seeds=[0, 1]"]))
    assert len(expected) == 4
    assert list_fingerprints(tabjepa.load_study({"extends": "smoke", "seeds": [0, 1]})) == expected
    assert list_fingerprints(tabjepa.load_study(SMOKE_STUDY, ["seeds=[0, 1]"])) == expected


def test_load_study_does_not_modify_its_dict():
    source = {"extends": "smoke", "arms": {"wide": {"model": {"width": 64}}}}
    serialized = json.dumps(source)
    tabjepa.load_study(source)
    assert json.dumps(source) == serialized


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"extends": "smoke", "seed": [0]}, "unknown key 'seed'"),
        ({"extends": "smoke", "scoring": {"suite": "no-such-suite"}}, "no-such-suite"),
        ("no-such-study", "no such study file"),
    ],
)
def test_invalid_study_raises_input_error(source, message):
    with pytest.raises(tabjepa.InputError, match=message):
        tabjepa.load_study(source)


def test_docstring_example_runs():
    result = doctest.testmod(studies)
    assert (result.failed, result.attempted > 0) == (0, True)


def test_run_study_matches_the_command_and_prints_nothing(tmp_path, capsys):
    study_file = write_study_file(tmp_path, {"a": {}})
    study = tabjepa.load_study(yaml.safe_load(study_file.read_text()))

    results = tabjepa.run_study(study, tmp_path / "python", local=True)

    assert capsys.readouterr().out == ""
    assert (tmp_path / "python/report.html").exists()
    assert run_local_study(study_file).exit_code == 0
    pd.testing.assert_frame_equal(results.scores, tabjepa.load_results(tmp_path / "out").scores)
    weights_path = "a/seed-0/final/model.safetensors"
    assert (tmp_path / "python" / weights_path).read_bytes() == (tmp_path / "out" / weights_path).read_bytes()


def test_second_call_extends_study_and_leaves_earlier_results_unchanged(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}})
    first = tabjepa.run_study(tabjepa.load_study(study_file), tmp_path / "out", local=True)
    second = tabjepa.run_study(tabjepa.load_study(study_file, ["stop.max_steps=6"]), tmp_path / "out", local=True)
    assert (list(first.runs["steps"]), list(second.runs["steps"])) == ([4], [6])

    with pytest.raises(tabjepa.InputError, match="holds a different study"):
        tabjepa.run_study(tabjepa.load_study(study_file, ["model.layers=1"]), tmp_path / "out", local=True)


def test_failed_run_is_logged_and_shown_in_results(tmp_path):
    study = tabjepa.load_study(write_study_file(tmp_path, {"a": {}}))
    with (
        mock.patch("tabjepa.training.learner.Learner.__init__", side_effect=RuntimeError("injected")),
        mock.patch("tabjepa.preflight.checks.run_preflight_checks"),
        mock.patch.object(studies.logger, "error") as log_error,
    ):
        results = tabjepa.run_study(study, tmp_path / "out", local=True)

    assert list(results.runs["state"]) == ["failed"]
    assert results.runs[["stop_reason", "parameter_count", "flops", "seconds"]].isna().all(axis=None)
    assert results.scores.empty
    assert list(results.scores) == ["arm", "seed", "step", "benchmark", "dataset", "task", "metric", "value"]
    assert "a/seed-0" in log_error.call_args.args


def test_invalid_tracking_uri_fails_before_anything_is_written(tmp_path):
    study = tabjepa.load_study("smoke", ["tracking.uri=mlruns"])
    with pytest.raises(tabjepa.InputError, match=r"tracking\.uri"):
        tabjepa.run_study(study, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_load_checkpoint_returns_module_in_evaluation_mode(finished_study):
    network = tabjepa.load_checkpoint(finished_study / "jepa/seed-0/final")
    assert isinstance(network, torch.nn.Module)
    assert not network.training


def test_every_export_resolves():
    assert [getattr(tabjepa, name).__name__ for name in tabjepa.__all__] == tabjepa.__all__
    assert set(tabjepa.__all__) <= set(dir(tabjepa))


def test_reading_a_study_imports_no_heavy_library_and_keeps_the_environment(finished_study):
    program = (
        "import os, sys; environment = dict(os.environ); import tabjepa; assert os.environ == environment;"
        "tabjepa.load_study('smoke'); tabjepa.load_results(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, finished_study], text=True).split()
    assert not {"torch", "ray", "mlflow"} & set(modules)


@pytest.mark.ray
def test_run_study_on_ray_syncs_to_mlflow(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}})
    program = (
        "import sys, tabjepa;print(*tabjepa.run_study(tabjepa.load_study(sys.argv[1]), sys.argv[2]).runs['state'])"
    )
    stdout = subprocess.check_output([sys.executable, "-c", program, study_file, tmp_path / "out"], text=True)

    assert stdout.split() == ["done"]
    assert list((tmp_path / "out/_mlflow").glob("*/artifacts/report.html"))
    assert list((tmp_path / "out/_mlflow").glob("*/artifacts/final/model.safetensors"))
