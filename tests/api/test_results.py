import json
import shutil

import pandas as pd
import pytest

import tabjepa
from tests.support.helpers import read_all_files, run_cli, run_local_study, write_study_file
from tests.support.outcomes import read_metric_rows

SEEDS = [0, 1, 2]
CUSTOM_BLOCK = """
from torch import nn


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.linear = nn.Linear(settings.width, settings.width)

    def forward(self, x, is_key, context):
        return x + self.linear(x)
"""


@pytest.fixture(scope="module")
def smoke_results(finished_study):
    return tabjepa.load_results(finished_study)


@pytest.fixture(scope="module")
def seeded_study(tmp_path_factory):
    """The directory of a study with two arms at three seeds. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("seeded")
    result = run_local_study(write_study_file(directory, {"a": {}, "b": {"model.layers": 1}}, seeds=SEEDS))
    assert result.exit_code == 0, result.stderr
    return directory / "out"


def read_scores_file(path):
    return pd.read_csv(path).set_index("dataset")


def count_checkpoint_parameters(checkpoint, **options):
    return sum(parameter.numel() for parameter in tabjepa.load_checkpoint(checkpoint, **options).parameters())


def test_runs_match_result_files_and_checkpoints(smoke_results, finished_study):
    assert list(smoke_results.runs["arm"]) == ["ds", "jepa"]
    for row in smoke_results.runs.to_dict("records"):
        run_directory = finished_study / row["arm"] / "seed-0"
        stored = json.loads((run_directory / "result.json").read_text())
        assert row == {
            "arm": row["arm"],
            "seed": 0,
            "state": "done",
            "parameter_count": count_checkpoint_parameters(run_directory / "final"),
            **{key: stored[key] for key in ("steps", "stop_reason", "flops", "seconds")},
        }


def test_metrics_hold_every_validation_value_unrounded(smoke_results, finished_study):
    assert list(smoke_results.metrics) == ["arm", "seed", "step", "metric", "value"]
    for arm in ("ds", "jepa"):
        expected = (
            pd.DataFrame(read_metric_rows(finished_study / arm / "seed-0")).set_index("step").drop(columns="time")
        )
        actual = smoke_results.metrics.query("arm == @arm").pivot(index="step", columns="metric", values="value")
        assert actual.to_dict() == expected.to_dict()


def test_scores_hold_snapshots_final_checkpoints_and_baselines(smoke_results, finished_study):
    scores = smoke_results.scores.set_index(["arm", "step", "dataset", "metric"])["value"]
    assert scores.index.is_unique
    assert scores.notna().all()
    assert set(smoke_results.scores["step"]) == {20, 30}
    for step, path in ((20, "snapshots/step-000000020/scores.csv"), (30, "scores.csv")):
        expected = read_scores_file(finished_study / "jepa/seed-0" / path)
        assert scores["jepa", step, "iris", "accuracy"] == expected.loc["iris", "score"]
        assert scores["jepa", step, "iris", "log_loss"] == expected.loc["iris", "log_loss"]
        assert scores["jepa", step, "diabetes", "r2"] == expected.loc["diabetes", "score"]

    baseline_scores = smoke_results.baseline_scores.set_index(["baseline", "dataset", "metric"])["value"]
    expected = read_scores_file(finished_study / "_baselines/linear.csv")
    assert baseline_scores["linear", "wine", "accuracy"] == expected.loc["wine", "score"]


def test_snapshot_of_the_last_step_is_not_counted_twice(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}}, checkpoints={"snapshot_every": 2, "score_every": 2})
    assert run_local_study(study_file).exit_code == 0
    scores = tabjepa.load_results(tmp_path / "out").scores
    assert list(scores.query("dataset == 'iris' and metric == 'accuracy'")["step"]) == [2, 4]


def test_compare_agrees_with_the_verdict(seeded_study, tmp_path, monkeypatch):
    monkeypatch.setattr("tabjepa.report.page.build_sections", lambda _: {})
    verdict = json.loads(run_cli("report", shutil.copytree(seeded_study, tmp_path / "copy"), "--json").stdout)
    results = tabjepa.load_results(seeded_study)

    comparison = results.compare(verdict["a"], verdict["b"])

    assert comparison.difference == verdict["difference"]
    assert list(comparison.interval) == verdict["interval"]
    assert comparison.p_value == verdict["p"]
    assert comparison.winner == verdict["winner"]
    assert results.verdict == verdict["verdict"]
    assert results.warnings == verdict["warnings"]


def test_compare_is_a_minus_b_and_lower_log_loss_wins(seeded_study, tmp_path):
    directory = shutil.copytree(seeded_study, tmp_path / "copy")
    for seed in SEEDS:
        scores = pd.read_csv(directory / f"a/seed-{seed}/scores.csv")
        scores["log_loss"] += 0.5 + 1e-5 * seed
        scores.to_csv(directory / f"b/seed-{seed}/scores.csv", index=False)
    results = tabjepa.load_results(directory)

    forward = results.compare("a", "b", metric="log_loss")
    backward = results.compare("b", "a", metric="log_loss")

    assert forward.difference == pytest.approx(-0.50001)
    assert backward.difference == pytest.approx(0.50001)
    assert forward.interval[0] < forward.difference < forward.interval[1] < 0
    assert (forward.winner, backward.winner) == ("a", "a")


def test_compare_with_one_seed_has_no_test(smoke_results):
    comparison = smoke_results.compare("jepa", "ds")
    assert comparison.difference is not None
    assert (comparison.interval, comparison.p_value, comparison.winner) == (None, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("jepa", "typo"), "typo"), (("jepa", "ds", "logloss"), "logloss"), (("ds", "ds"), "ds")],
)
def test_compare_rejects_invalid_arguments(smoke_results, arguments, message):
    with pytest.raises(tabjepa.InputError, match=message):
        smoke_results.compare(*arguments)


def test_unfinished_and_corrupt_runs_are_loaded_without_writing(study_copy):
    for name in ("result.json", "scores.csv"):
        (study_copy / "ds/seed-0" / name).unlink()
    (study_copy / "jepa/seed-0/metrics.jsonl").write_text('{"step": ')
    files_before = read_all_files(study_copy)

    results = tabjepa.load_results(study_copy)

    assert list(results.runs["state"]) == ["stopped", "failed"]
    assert results.runs["flops"].isna().all()
    assert set(results.metrics["arm"]) == {"ds"}
    assert set(results.scores["step"]) == {20}
    assert read_all_files(study_copy) == files_before


def test_parameters_of_custom_network_are_counted_without_running_its_code(tmp_path, monkeypatch):
    (tmp_path / "block.py").write_text(CUSTOM_BLOCK)
    assert run_local_study(write_study_file(tmp_path, {"a": {"model.block": "block.py:Block"}})).exit_code == 0
    expected = count_checkpoint_parameters(tmp_path / "out/a/seed-0/final", trust_code=True)
    monkeypatch.setattr("torch.nn.Module.__init__", lambda *_: pytest.fail("a network was built"))

    assert list(tabjepa.load_results(tmp_path / "out").runs["parameter_count"]) == [expected]


def test_directory_without_study_raises_input_error(tmp_path):
    with pytest.raises(tabjepa.InputError, match=r"has no study\.json"):
        tabjepa.load_results(tmp_path)
