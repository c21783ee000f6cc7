"""Validation metrics are on the study's tables and scale, and a run is judged on a task that it trains."""

import json

import pytest
import torch

from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.study.loading import load_study
from tabjepa.training.learner import Learner
from tabjepa.training.validation import Validator
from tests.support.helpers import (
    SINGLE_PROCESS,
    generate_batch_future,
    make_tiny_recipe,
    run_cli,
    run_local_study,
    write_study_file,
)
from tests.support.outcomes import read_history, read_outcome

OTHER_ARMS = {
    "other-prior": {"prior": {"rows": [32, 40], "version": 1}},
    "other-head": {"model": {"support": 6, "bins": 64, "class_labels": "value"}},
}
INCOMPARABLE_WARNING = "validated on different tables or scales"
PRIOR_WITH_INDEPENDENT_FEATURES = """
def sample_table(rng, rows, features, classes):
    X = rng.normal(size=(rows, features))
    return X, abs(X[:, 0])
"""


def read_mean_predictor_errors(study_directory):
    return [read_history(run_directory)[-1]["constant_mse"] for run_directory in study_directory.glob("*/seed-0")]


def make_constant_network(recipe, predicted_bin):
    network = Learner(recipe, 0, SINGLE_PROCESS).copy_averaged_network()
    network.head.out.weight.zero_()
    network.head.out.bias.copy_(1000 * (torch.arange(recipe.model.bins) == predicted_bin))
    return network


def get_clamped_truth(validator):
    return torch.cat([batch.cells.values[batch.cells.hidden] for batch in validator.batches["cells"]]).clamp(-3, 3)


def test_value_mse_and_mean_predictor_mse_match_definitions():
    recipe = make_tiny_recipe(model={"class_labels": "value"})
    validator = Validator(recipe, generate_batch_future, SINGLE_PROCESS)
    metrics = validator.compute_metrics(make_constant_network(recipe, predicted_bin=20))
    truth = get_clamped_truth(validator)
    bin_center = 20.5 * 6 / 32 - 3
    assert metrics["constant_mse"] == pytest.approx(float(truth.var(correction=0)), rel=1e-5)
    assert metrics["value_mse"] == pytest.approx(float((truth - bin_center).square().mean()), rel=1e-5)


def test_arms_with_other_priors_and_heads_share_validation_even_if_added_later(tmp_path):
    file = write_study_file(tmp_path, {"first": {}, "other-head": OTHER_ARMS["other-head"]})
    assert run_local_study(file).exit_code == 0

    result = run_local_study(write_study_file(tmp_path, OTHER_ARMS))
    assert result.exit_code == 0
    assert INCOMPARABLE_WARNING not in result.stderr
    errors = read_mean_predictor_errors(tmp_path / "out")
    assert len(errors) == 3
    assert len(set(errors)) == 1

    separate_arm = OTHER_ARMS["other-prior"] | {"validation": {"prior": None}}
    result = run_local_study(write_study_file(tmp_path, OTHER_ARMS | {"separate": separate_arm}))
    assert len(set(read_mean_predictor_errors(tmp_path / "out"))) == 2
    assert INCOMPARABLE_WARNING in result.stderr


def test_head_with_wider_support_is_validated_on_study_scale(tmp_path):
    recipe = load_study(write_study_file(tmp_path, {"first": {}} | OTHER_ARMS)).arms["other-head"]
    validator = Validator(recipe, generate_batch_future, SINGLE_PROCESS)
    metrics = validator.compute_metrics(make_constant_network(recipe, predicted_bin=63))  # 5.9, clamped to 3
    assert metrics["value_mse"] == pytest.approx(float((get_clamped_truth(validator) - 3).square().mean()), rel=1e-5)


def test_arm_that_hides_only_target_is_judged_on_target(tmp_path):
    (tmp_path / "prior.py").write_text(PRIOR_WITH_INDEPENDENT_FEATURES)
    file = write_study_file(
        tmp_path,
        {"default": {}, "explicit": {"stop": {"metric": "value_mse"}}},
        prior={"name": "prior.py:sample_table", "rows": [64, 64], "features": [8, 8], "classification_share": 0},
        model={"kernels": ["gaussian"]},
        masking={"policies": ["target"]},
        optimizer={"learning_rate": 0.01},
        stop={"every": 1, "max_steps": 12, "patience": 3},
        checkpoints={"snapshot_every": 1},
    )
    assert run_local_study(file).exit_code == 0
    statuses = json.loads(run_cli("status", tmp_path / "out", "--json").stdout)
    expected_metrics = {"default": "target_column_value_mse", "explicit": "value_mse"}
    results = []
    for (arm, metric), status in zip(expected_metrics.items(), statuses, strict=True):
        run_directory = tmp_path / "out" / arm / "seed-0"
        history = read_history(run_directory)
        result = json.loads((run_directory / "result.json").read_text())
        best = min(history, key=lambda row: row[metric])
        assert (result["metric"], result["best_step"], status["best"]) == (metric, best["step"], best[metric])
        best_snapshot = run_directory / f"snapshots/step-{best['step']:09d}/model.safetensors"
        assert read_outcome(run_directory)["best"] == best_snapshot.read_bytes()
        is_at_mean_predictor = history[-1][metric] >= 0.98 * history[-1][metric.replace("value", "constant")]
        assert (result["stop_reason"] == "collapse") == is_at_mean_predictor
        results.append(result)
    for key in ("steps", "best_step", "stop_reason"):
        assert results[0][key] != results[1][key], key


def test_probe_of_kernel_network_reads_only_latents(tmp_path):
    file = write_study_file(tmp_path, {"probe": {"probe.checkpoint": "default"}}, prior={"rows": [64, 64]})
    recipe = load_study(file).arms["probe"]
    network = Learner(recipe, 0, SINGLE_PROCESS, load_checkpoint("default")).copy_averaged_network()
    network.encoder.register_forward_hook(lambda _module, _inputs, latents: 0 * latents)
    metrics = Validator(recipe, generate_batch_future, SINGLE_PROCESS).compute_metrics(network)
    assert metrics["target_column_value_mse"] > 0.98 * metrics["target_column_constant_mse"]


def test_probe_fingerprint_depends_on_probed_arm(tmp_path):
    file = write_study_file(tmp_path, {"a": {}, "probe": {"probe.arm": "a"}})
    original = load_study(file).runs[1]
    changed = load_study(file, ["arms.a.optimizer.learning_rate=1"]).runs[1]
    assert original.recipe == changed.recipe
    assert original.fingerprint != changed.fingerprint
