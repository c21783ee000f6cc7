"""The bundled studies, and robustness sweeps of a finished one."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import score_dataset
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.evaluation.sweeps import sweep_dataset
from tabjepa.study.files import list_bundled_studies
from tabjepa.study.loading import load_study
from tabjepa.study.trees import flatten_tree
from tests.support.helpers import run_cli, run_local_study

TWO_CORE_STUDIES = [name for name in list_bundled_studies() if name.startswith("two-cores/")]


def find_differing_keys(first_recipe, second_recipe):
    first_values = flatten_tree(first_recipe.model_dump())
    second_values = flatten_tree(second_recipe.model_dump())
    return {key for key in first_values if first_values[key] != second_values[key]}


@pytest.mark.parametrize("name", TWO_CORE_STUDIES)
def test_two_core_variant_has_same_arms_with_smaller_model(name):
    small_study = load_study(name)
    full_study = load_study(name.removeprefix("two-cores/"))
    assert list(small_study.arms) == list(full_study.arms)
    assert small_study.settings.contrast == full_study.settings.contrast
    if name != "two-cores/probe-checkpoint":
        assert {recipe.model.width for recipe in full_study.arms.values()} == {256}
        assert max(recipe.model.width for recipe in small_study.arms.values()) <= 64


@pytest.mark.parametrize("prefix", ["", "two-cores/"])
@pytest.mark.parametrize(
    ("name", "reference_arm"), [("ablations", "jepa"), ("collapse", "jepa"), ("control", "jepa"), ("noise-floor", "ds")]
)
def test_each_control_and_ablation_changes_one_distinct_setting(prefix, name, reference_arm):
    arms = load_study(prefix + name).arms
    key_sets = [find_differing_keys(arms[reference_arm], arms[arm]) for arm in arms if arm not in ("ds", "jepa")]
    assert {len(keys) for keys in key_sets} == {1}
    assert len(set().union(*key_sets)) == len(key_sets)


@pytest.mark.parametrize("name", [*TWO_CORE_STUDIES, "fast", "default"])
def test_bundled_study_trains(name, tmp_path):
    study = load_study(name)
    overrides = ["seeds=[0]", "scoring={rows: 16, test_rows: 8, features: 2, splits: 1, baselines: []}"]
    for arm, recipe in study.arms.items():
        small_values = {
            "prior.batch_size": 1,
            "prior.rows": [64, 64],
            "prior.features": [3, 3],
            "stop.max_steps": 2,
            "validation.batches": 1,
            "masking.warmup_steps": min(1, recipe.masking.warmup_steps),
        }
        overrides += [f"arms.{arm}.{key}={value}" for key, value in small_values.items()]

    result = run_local_study(name, *overrides, output_directory=tmp_path)

    assert result.exit_code == 0, result.stderr
    for arm, recipe in study.arms.items():
        assert json.loads((tmp_path / arm / "seed-0/result.json").read_text())["steps"] == 2
        if recipe.probe.arm:
            weights = load_file(tmp_path / arm / "seed-0/final/model.safetensors")
            parent_weights = load_file(tmp_path / recipe.probe.arm / "seed-0/final/model.safetensors")
            changed_names = {key for key in weights if not torch.equal(weights[key], parent_weights[key])}
            assert changed_names == {key for key in weights if key.startswith("head.")}


def test_bundled_study_is_found_by_name_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "control" in run_cli("plan", "two-cores/control").stdout


def test_report_works_on_unfinished_study(study_copy):
    shutil.rmtree(study_copy / "jepa")
    (study_copy / "ds/seed-0/scores.csv").unlink()
    assert "too few seeds" in run_cli("report", study_copy).stdout.lower()
    assert "Only 0 of 2 runs" in (study_copy / "report.html").read_text()


def test_sweep_is_plotted_and_perturbations_lower_scores(study_copy):
    result = run_cli("sweep", study_copy, "--rows", 64, "--features", 4, "--splits", 1)

    assert result.exit_code == 0, result.stderr
    assert (study_copy / "_report/figure-sweeps.pdf").read_bytes().startswith(b"%PDF")
    means = pd.read_csv(study_copy / "_sweeps/linear (baseline)/0.csv").groupby(["sweep", "level"])["score"].mean()
    assert means["context", 64] == means["missing", 0] > means["context", 16]
    for sweep in ("missing", "label_noise", "feature_noise"):
        assert means[sweep].iloc[-1] < means[sweep, 0] - 0.03
    assert "other settings" in run_cli("sweep", study_copy).stderr


def test_context_sweep_matches_fair_protocol_with_that_context():
    model = load_model("linear", "fair")
    dataset = next(dataset for dataset in load_suite("builtin") if dataset.name == "digits")
    rows = sweep_dataset(model, dataset, ProtocolSettings(protocol="fair", rows=64, features=4, splits=1))
    expected = score_dataset(model, dataset, ProtocolSettings(protocol="fair", rows=32, features=4, splits=1))
    assert [row["score"] for row in rows if (row["sweep"], row["level"]) == ("context", 32)] == [expected["score"]]


def test_checkpoint_is_swept_again_after_its_weights_change(finished_study, tmp_path):
    scores = set()
    for arm in ("ds", "jepa"):
        checkpoint = shutil.copytree(finished_study / arm / "seed-0/final", tmp_path / "model", dirs_exist_ok=True)
        result = run_cli("sweep", checkpoint, "--out", tmp_path / "out", "--rows=16", "--features=2", "--splits=1")
        assert result.exit_code == 0
        scores.update(file.read_text() for file in tmp_path.glob("out/*/0.csv"))
    assert len(scores) == 2
