"""Complete studies with `--local`: their files, their resumption, and their failures."""

import json
import os
import resource
import signal
import subprocess
import sys

import pandas as pd
import pytest

from tabjepa.study.provenance import get_library_versions
from tests.support.helpers import SMOKE_STUDY, read_all_files, run_cli
from tests.support.outcomes import read_last_step, read_outcome
from tests.support.processes import REPOSITORY_ROOT, build_run_command, wait_until

LONG_SINGLE_ARM = ("arms.ds=false", "stop.max_steps=120", "stop.patience=99", "scoring.baselines=[]")
FINISHED_STUDY_CHECKPOINTS = "checkpoints={snapshot_every: 10, score_every: 20}"


def run_locally(output_directory, *overrides, study=SMOKE_STUDY):
    options = [f"--set={override}" for override in overrides]
    return run_cli("run", study, "--out", output_directory, "--local", *options)


def read_states(output_directory):
    statuses = json.loads(run_cli("status", output_directory, "--json").stdout)
    return {status["run"]: status["state"] for status in statuses}


def read_json(file):
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def uninterrupted_outcome(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    assert run_locally(output_directory, *LONG_SINGLE_ARM).exit_code == 0
    return read_outcome(output_directory / "jepa/seed-0")


@pytest.mark.parametrize("arm", ["ds", "jepa"])
def test_finished_run_has_all_files(finished_study, arm):
    run_directory = finished_study / arm / "seed-0"
    assert read_json(run_directory / "result.json")["steps"] == read_last_step(run_directory) == 30
    assert read_json(run_directory / "final/config.json")["format_version"] == 1
    assert pd.read_csv(run_directory / "scores.csv")["score"].count() == 5
    assert len(list(run_directory.glob("snapshots/*/model.safetensors"))) == 3
    assert [file.parent.name for file in run_directory.glob("snapshots/*/scores.csv")] == ["step-000000020"]
    record = read_json(run_directory / "run.json")
    assert record["settings"]["model"]["width"] == 32
    assert record["starts"][0]["libraries"]["torch"] == get_library_versions()["torch"]
    assert len(record["starts"][0]["code"]["source_sha256"]) == 64


def test_status_shows_progress_of_each_run(finished_study):
    history = pd.read_json(finished_study / "ds/seed-0/metrics.jsonl", lines=True, precise_float=True)
    status = json.loads(run_cli("status", finished_study, "--json").stdout)[0]
    assert (status["step"], status["best_value_mse"]) == (30, history["value_mse"].min())
    assert status["steps_per_second"] > 0
    assert 0 <= status["waiting_share"] < 1
    assert f"{status['best_value_mse']:.3f}" in run_cli("status", finished_study).stdout


def test_added_seeds_and_arms_train_only_new_runs(study_copy):
    original_files = read_all_files(study_copy / "ds/seed-0") | read_all_files(study_copy / "jepa/seed-0")
    result = run_locally(study_copy, "seeds=[0, 1]", "arms.jepa=false", "arms.twin={}")
    assert result.exit_code == 0
    assert original_files.items() <= read_all_files(study_copy).items()
    expected_runs = ["ds/seed-0", "ds/seed-1", "jepa/seed-0", "twin/seed-0", "twin/seed-1"]
    assert read_states(study_copy) == dict.fromkeys(expected_runs, "done")
    assert read_outcome(study_copy / "twin/seed-1") == read_outcome(study_copy / "ds/seed-1")
    assert read_outcome(study_copy / "ds/seed-1") != read_outcome(study_copy / "ds/seed-0")
    assert "Prior cache hit rate: 69% (30 batches generated for 96 requests)" in result.stderr


def test_missing_scores_are_recomputed_without_training(study_copy):
    original_files = read_all_files(study_copy / "ds")
    (study_copy / "ds/seed-0/scores.csv").unlink()
    assert read_states(study_copy)["ds/seed-0"] == "stopped"
    assert run_locally(study_copy).exit_code == 0
    assert read_all_files(study_copy / "ds") == original_files


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.width=16", "arms.ds.model.width: stored 32, requested 16"),
        ("scoring.rows=64", "scoring.rows: stored 128"),
    ],
)
def test_directory_of_different_study_is_not_modified(study_copy, override, cause):
    original_files = read_all_files(study_copy)
    result = run_locally(study_copy, override)
    assert result.exit_code == 2
    assert read_all_files(study_copy) == original_files
    assert cause in result.stderr


def test_unrelated_files_are_never_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("unrelated")
    assert "would be overwritten" in run_locally(tmp_path).stderr
    assert "is a file" in run_locally(tmp_path / "report.html").stderr
    assert run_locally(tmp_path / "report.html/child").exit_code == 2
    assert "holds no study" in run_cli("status", tmp_path).stderr
    assert read_all_files(tmp_path) == {tmp_path / "report.html": b"unrelated"}


def test_diverging_arm_fails_and_other_arms_finish(tmp_path):
    result = run_locally(tmp_path, "arms.ds.optimizer.learning_rate=1e30")
    assert result.exit_code == 1
    assert read_states(tmp_path) == {"ds/seed-0": "failed", "jepa/seed-0": "done"}
    assert "ds/seed-0 failed: diverged after step" in (tmp_path / "report.html").read_text()


def test_report_has_comparison_and_figures_and_escapes_names(study_copy):
    manifest_file = study_copy / "study.json"
    manifest_file.write_text(json.dumps(read_json(manifest_file) | {"name": "<script>x</script>"}))
    assert run_cli("report", study_copy).exit_code == 0

    scores_files = [study_copy / arm / "seed-0/scores.csv" for arm in ("jepa", "ds")]
    counts = json.loads(run_cli("compare", *scores_files, "--json").stdout)["classification"]
    wins = pd.read_csv(study_copy / "_report/wins.csv").set_index(["A vs B", "task"])
    assert wins.loc[("jepa vs ds", "classification"), "wins:losses"] == f"{counts['wins']}:{counts['losses']}"

    page = (study_copy / "report.html").read_text()
    assert page.lower().index("too few seeds") < page.index("<table")
    assert page.count("data:image/svg+xml") == len(list(study_copy.glob("_report/figure-*.pdf"))) == 4
    assert len(list(study_copy.glob("_report/table-*.tex"))) == 5
    assert r"breast\_cancer" in (study_copy / "_report/table-5-datasets.tex").read_text()
    assert "<script" not in page
    assert "http" not in page.replace("https", "")[: page.index("<img")]


@pytest.mark.parametrize(("stop_signal", "expected_exit_code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_second_driver_is_rejected_and_killed_driver_resumes_bit_identically(
    uninterrupted_outcome, tmp_path, stop_signal, expected_exit_code
):
    # Ray and MLflow cannot be imported in the driver, as on a machine without them.
    for module_name in ("ray", "mlflow"):
        (tmp_path / f"{module_name}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY_ROOT)])}
    output_directory = tmp_path / "out"
    run_directory = output_directory / "jepa/seed-0"
    command = build_run_command("smoke.yaml", output_directory, *LONG_SINGLE_ARM, local=True)
    with subprocess.Popen(command, env=environment) as driver:
        wait_until(lambda: read_last_step(run_directory) >= 20, "step 20", timeout_seconds=60, interval_seconds=0.01)
        driver.send_signal(signal.SIGSTOP)
        second_driver = run_locally(output_directory, *LONG_SINGLE_ARM)
        states_while_running = read_states(output_directory)
        driver.send_signal(stop_signal)
        driver.send_signal(signal.SIGCONT)
    assert driver.returncode == expected_exit_code
    assert states_while_running == {"jepa/seed-0": "running"}
    assert second_driver.exit_code == 2
    assert f"being written by process {driver.pid}" in second_driver.stderr

    assert read_states(output_directory) == {"jepa/seed-0": "stopped"}
    assert run_locally(output_directory, *LONG_SINGLE_ARM).exit_code == 0
    assert read_outcome(run_directory) == uninterrupted_outcome


def test_run_fails_on_full_disk_and_resumes(uninterrupted_outcome, tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, hard_limit))
    try:
        result = run_locally(tmp_path, *LONG_SINGLE_ARM)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert result.exit_code == 1
    assert "File too large" in result.stderr
    assert not list(tmp_path.rglob("*.unfinished"))
    assert run_locally(tmp_path, *LONG_SINGLE_ARM).exit_code == 0
    assert read_outcome(tmp_path / "jepa/seed-0") == uninterrupted_outcome


def test_paper_study_trains_on_graph_prior_at_full_model_size(tmp_path):
    overrides = [
        "prior={batch_size: 1, rows: [32, 32], features: [3, 3]}",
        "stop.max_steps=2",
        "compute.threads=1",
        "arms.jepa.masking.warmup_steps=1",
        "arms.ds.validation.batches=1",
        "arms.jepa.validation.batches=1",
        "scoring={suite: builtin, rows: 16, test_rows: 8, features: 2, splits: 1, baselines: []}",
    ]
    result = run_locally(tmp_path, *overrides, study=REPOSITORY_ROOT / "jobs/paper.yaml")
    assert result.exit_code == 0, result.stderr
    assert [read_last_step(tmp_path / arm / "seed-0") for arm in ("ds", "jepa")] == [2, 2]


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "tabjepa", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "compare" in process.stdout
    imported_modules = {line.split()[-1] for line in process.stderr.splitlines()}
    assert not imported_modules & {"numpy", "pandas", "torch", "ray"}


def test_classifier_baseline_keeps_r2_of_arms_and_failing_baseline_is_reported(study_copy):
    baselines = "[sklearn.naive_bayes:GaussianNB, sklearn.isotonic:IsotonicRegression]"
    result = run_locally(study_copy, FINISHED_STUDY_CHECKPOINTS, f"scoring.baselines={baselines}")
    assert result.exit_code == 1
    assert "no table could be scored" in result.stderr
    means = pd.read_csv(study_copy / "_report/means.csv")
    assert list(means["accuracy"].notna()) == [True, True, True]
    assert list(means["R²"].notna()) == [True, True, False]


def test_contrast_declared_after_scoring_is_not_primary(study_copy):
    result = run_locally(study_copy, FINISHED_STUDY_CHECKPOINTS, "contrast={a: ds, b: jepa, metric: r2}")
    assert "contrast is ignored" in result.stderr
    assert read_json(study_copy / "study.json")["contrast"] is None


def test_suite_that_changed_after_scoring_is_rejected(tmp_path):
    (tmp_path / "index.csv").write_text("name,file,task,target\nline,line.csv,regression,y\n")
    pd.DataFrame({"x": range(40), "y": range(40)}).to_csv(tmp_path / "line.csv", index=False)
    overrides = ("arms.jepa=false", "stop.max_steps=1", f"scoring.suite={tmp_path}")
    assert run_locally(tmp_path / "study", *overrides).exit_code == 0
    pd.DataFrame({"x": range(40), "y": range(40, 0, -1)}).to_csv(tmp_path / "line.csv", index=False)
    result = run_locally(tmp_path / "study", *overrides, "seeds=[0, 1]")
    assert result.exit_code == 2
    assert "have changed" in result.stderr


def test_manifest_of_format_1_continues_with_its_prior_version(tmp_path):
    overrides = ("arms.jepa=false", "scoring.baselines=[]", "stop.max_steps=10")
    assert run_locally(tmp_path, *overrides, "prior.version=1").exit_code == 0
    manifest = read_json(tmp_path / "study.json") | {"format_version": 1}
    manifest["arms"]["ds"]["prior_version"] = manifest["arms"]["ds"]["recipe"]["prior"].pop("version")
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    assert run_cli("report", tmp_path).exit_code == 0
    assert "arms.ds.prior.version: stored 1, requested 2" in run_locally(tmp_path, *overrides).stderr
    assert run_locally(tmp_path, *overrides, "prior.version=1", "seeds=[1]").exit_code == 0
    assert read_states(tmp_path) == {"ds/seed-0": "done", "ds/seed-1": "done"}
