"""Custom components in a study: they take effect, they are part of its identity, and checkpoints store them."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from tabjepa import InputError, TabJEPAImputer, TabJEPARegressor
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.prior.sampling import get_stream_name
from tabjepa.randomness import Stream
from tabjepa.study.loading import load_study
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    JEPA_SETTINGS,
    TINY_SETTINGS,
    make_network,
    make_tiny_recipe,
    read_all_files,
    run_cli,
    run_local_study,
    write_study_file,
)
from tests.support.outcomes import read_history, read_outcome

PRIOR_SOURCE = """\
import helpers

def table(rng, rows, features, classes, noise=0.1):
    return helpers.sample_table(rng, rows, features)
"""
HELPERS_SOURCE = """\
def sample_table(rng, rows, features):
    X = rng.normal(size=(rows, features))
    return X, X[:, 0] > 0
"""
BLOCK_SOURCE = """\
from tabjepa.model.transformer.blocks import Block

class RecordingBlock(Block):
    def forward(self, x, is_key, context):
        x = super().forward(x, is_key, context)
        self.mean_square = x.square().mean()
        return x
"""
PENALTY_SOURCE = """\
import schedulefree
from recording import RecordingBlock

def compute_penalty(batch, scales):
    block, _ = [module for module in batch.network.modules() if isinstance(module, RecordingBlock)]
    return scales["encoder.stack"] * block.mean_square, 1

def build_radam(parameters, learning_rate):
    return schedulefree.RAdamScheduleFree(parameters.values(), learning_rate)
"""
PREDICT_FROM_PICKLE_SCRIPT = """\
import pickle

with open("model.pickle", "rb") as file:
    model, X = pickle.load(file)
print(*model.predict(X), *model.fit(X, X[:, 0]).predict(X))
"""
CUSTOM_ARMS = {"custom": {"prior": {"name": "idea.py:table"}}}
NANO_NETWORK = f"{EXAMPLES_DIRECTORY}/network.py:Nano"
X = np.random.default_rng(0).standard_normal((30, 3))
X_WITH_MISSING = np.where(X > 1, np.nan, X)


@pytest.fixture(scope="module")
def examples_study(tmp_path_factory):
    """Run `examples/all.yaml` from a copy that is then deleted, and return the study directory."""
    source_directory = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path_factory.mktemp("examples") / "source")
    study_directory = source_directory.parent / "out"
    overrides = [f"{key}={json.dumps(value)}" for key, value in TINY_SETTINGS.items()]
    overrides += ["seeds=[0]", "prior.row_multiple=1", "scoring={rows: 16, test_rows: 8, features: 2, splits: 1}"]
    options = [f"--set={override}" for override in overrides]
    result = run_cli("run", source_directory / "all.yaml", "--local", "--out", study_directory, *options)
    assert result.exit_code == 0, result.stderr
    shutil.rmtree(source_directory)
    return study_directory


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "idea.py").write_text(PRIOR_SOURCE)
    (tmp_path / "helpers.py").write_text(HELPERS_SOURCE)
    return tmp_path


def test_each_example_is_an_arm_of_all_yaml_and_is_short():
    combined_study = load_study(EXAMPLES_DIRECTORY / "all.yaml")
    for example in ("prior", "mask", "loss", "optimizer", "block", "network"):
        arm = f"own-{example}"
        assert load_study(EXAMPLES_DIRECTORY / f"{example}.yaml").arms[arm] == combined_study.arms[arm]
    long_files = [file.name for file in EXAMPLES_DIRECTORY.glob("*.py") if len(file.read_text().splitlines()) > 40]
    assert long_files == ["network.py"]


def test_each_component_type_changes_the_run_and_all_share_one_validation(examples_study):
    run_directories = list(examples_study.glob("*/seed-0"))
    assert len(run_directories) == 7
    assert len({read_outcome(directory)["final"] for directory in run_directories}) == 7
    assert len({read_history(directory)[-1]["constant_mse"] for directory in run_directories}) == 1
    assert {"distance_loss", "train_distance_loss"} <= read_history(examples_study / "own-loss/seed-0")[-1].keys()
    assert "neighbours (baseline)" in list(pd.read_csv(examples_study / "_report/means.csv")["model"])
    changed_keys = set(pd.read_csv(examples_study / "_report/changes.csv")["setting"])
    assert "prior.name" in changed_keys
    assert "prior.version" not in changed_keys
    assert "identical weights" not in (examples_study / "report.html").read_text()
    example_files = [file.name for file in EXAMPLES_DIRECTORY.glob("*.py") if not file.name.startswith("small_scm")]
    assert sorted(file.name for file in examples_study.glob("_code/*/*")) == sorted(example_files)


@pytest.mark.parametrize("example", ["block", "network"])
def test_checkpoint_with_custom_code_needs_trust_and_unchanged_code(examples_study, tmp_path, example):
    checkpoint = shutil.copytree(examples_study / f"own-{example}/seed-0/final", tmp_path / "checkpoint")
    with pytest.raises(InputError, match=rf"needs custom code, {example}\.py.*trust_code"):
        TabJEPARegressor(checkpoint).fit(X, X[:, 0])
    assert "--trust-code" in run_cli("score", checkpoint, "--out", tmp_path / "scores.csv").stderr
    imputer = TabJEPAImputer(checkpoint, method="cells", trust_code=True)
    assert np.isfinite(imputer.fit_transform(X_WITH_MISSING)).all()

    (source_file,) = checkpoint.glob("code/*/*.py")
    source_file.write_text(source_file.read_text() + "# edited\n")
    with pytest.raises(InputError, match="is corrupt, or was edited"):
        load_checkpoint(checkpoint, trust_code=True)
    source_file.unlink()
    with pytest.raises(InputError, match=rf"code of {example}\.py:\w+ is missing"):
        load_checkpoint(checkpoint, trust_code=True)


def test_new_process_predicts_the_same_from_pickle_and_from_checkpoint(examples_study, tmp_path):
    model = TabJEPARegressor(examples_study / "own-network/seed-0/final", trust_code=True).fit(X, X[:, 0])
    (tmp_path / "model.pickle").write_bytes(pickle.dumps((model, X)))
    command = [sys.executable, "-c", PREDICT_FROM_PICKLE_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert list(map(float, process.stdout.split())) == pytest.approx([*model.predict(X)] * 2), process.stderr


def test_checkpoint_stores_recipe_and_needs_no_trust_for_training_code(examples_study):
    checkpoint = examples_study / "own-optimizer/seed-0/final"
    recipe = json.loads((checkpoint / "config.json").read_text())["training"]["recipe"]
    assert recipe == json.loads((checkpoint.parent / "run.json").read_text())["settings"]
    stored_sources = [file.read_bytes() for file in checkpoint.glob("code/*/*")]
    assert stored_sources == [(EXAMPLES_DIRECTORY / "optimizer.py").read_bytes()]
    assert TabJEPARegressor(checkpoint).fit(X, X[:, 0]).predict(X).shape == (30,)


def test_fingerprint_and_stream_name_depend_on_source_and_args_but_not_on_path(source_directory):
    def compute_identity(directory, *overrides):
        (run,) = load_study(write_study_file(directory, CUSTOM_ARMS), overrides).runs
        return run.fingerprint, get_stream_name(run.recipe.prior, Stream(0))

    identities = [compute_identity(source_directory), compute_identity(source_directory, "prior.args.noise=1e-3")]
    moved_directory = shutil.copytree(source_directory, source_directory / "moved, elsewhere")
    assert compute_identity(moved_directory) == identities[0]
    assert compute_identity(source_directory, "prior.args.noise=0.001") == identities[1]
    for file in (source_directory / "idea.py", source_directory / "helpers.py"):
        file.write_text(file.read_text() + "\n")
        identities.append(compute_identity(source_directory))
    fingerprints, stream_names = zip(*identities, strict=True)
    assert len(set(fingerprints)) == 4
    assert len(set(stream_names)) == 4


def test_files_resolve_relative_to_their_study_and_modules_through_sys_path(source_directory, monkeypatch):
    subdirectory = source_directory / "subdirectory"
    (subdirectory / "package").mkdir(parents=True)
    (subdirectory / "idea.py").write_text(PRIOR_SOURCE)
    (subdirectory / "package/__init__.py").write_text("")
    (subdirectory / "package/priors.py").write_text(PRIOR_SOURCE.replace("import helpers", "from . import helpers"))
    (subdirectory / "package/helpers.py").write_text(HELPERS_SOURCE)
    monkeypatch.syspath_prepend(subdirectory)
    parent_file = write_study_file(source_directory, CUSTOM_ARMS)
    study_file = subdirectory / "study.yaml"
    arms = "{sibling: {prior.name: idea.py:table}, module: {prior.name: package.priors:table}}"
    study_file.write_text(f"extends: ../{parent_file.name}\narms: {arms}")

    files_by_arm = {arm: sorted(recipe.prior.source_code.files) for arm, recipe in load_study(study_file).arms.items()}
    assert files_by_arm == {
        "custom": ["helpers.py", "idea.py"],
        "sibling": ["idea.py"],
        "module": ["package/__init__.py", "package/helpers.py", "package/priors.py"],
    }
    assert "idea.py, line 1: needs helpers" in run_cli("plan", study_file).stderr
    assert run_cli("plan", study_file, "--set", "arms.sibling=false").exit_code == 0


def test_edited_code_is_rejected_unless_a_new_arm_uses_it_and_old_arms_keep_their_code(source_directory):
    study_directory = source_directory / "out"
    assert run_local_study(write_study_file(source_directory, CUSTOM_ARMS), "seeds=[0, 1]").exit_code == 0
    expected = read_outcome(study_directory / "custom/seed-1")
    shutil.rmtree(study_directory / "custom/seed-1")
    shutil.rmtree(study_directory / "_tables")
    (source_directory / "helpers.py").write_text(HELPERS_SOURCE.replace("> 0", "> 1"))

    stored_files = read_all_files(study_directory)
    result = run_local_study(write_study_file(source_directory, CUSTOM_ARMS | {"unrelated": {}}))
    assert result.exit_code == 2
    assert read_all_files(study_directory) == stored_files
    assert "helpers.py has changed since the arm custom began" in result.stderr
    assert f"restore it from {next(study_directory.glob('_code/*'))}" in result.stderr

    # In a new process, only the study directory has the old code.
    study_file = write_study_file(source_directory, CUSTOM_ARMS | {"edited": CUSTOM_ARMS["custom"]})
    arguments = ["run", study_file, "--local", "--out", study_directory, "--set=seeds=[1]"]
    process = subprocess.run([sys.executable, "-m", "tabjepa", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "the arm custom keeps the stored version of idea.py:table" in process.stderr
    assert read_outcome(study_directory / "custom/seed-1") == expected
    assert read_outcome(study_directory / "edited/seed-1") != expected
    assert "different versions of its code in custom and in edited" in (study_directory / "report.html").read_text()
    assert run_local_study(study_file, "seeds=[1]").exit_code == 0
    assert "args.noise: stored unset" in run_local_study(study_file, "prior.args.noise=1").stderr


def test_arms_with_identical_weights_cause_a_warning(tmp_path):
    result = run_local_study(write_study_file(tmp_path, {"a": {}, "b": {"masking.target_share": [0.3, 0.4]}}))
    for output in (result.stderr, (tmp_path / "out/report.html").read_text()):
        assert "The arms a and b ended with identical weights" in output
        assert "source code of tabjepa has changed" not in output


def test_latent_loss_and_probe_work_with_custom_network(tmp_path):
    arms = {
        "jepa": JEPA_SETTINGS | {"model": JEPA_SETTINGS["model"] | {"name": NANO_NETWORK}},
        "probe": {"probe.arm": "jepa"},
    }
    result = run_local_study(write_study_file(tmp_path, arms))
    assert result.exit_code == 0, result.stderr
    trained = load_checkpoint(tmp_path / "out/jepa/seed-0/final", trust_code=True)
    probe = load_checkpoint(tmp_path / "out/probe/seed-0/final", trust_code=True)
    torch.testing.assert_close(probe.encoder.state_dict(), trained.encoder.state_dict(), rtol=0, atol=0)
    assert read_history(tmp_path / "out/jepa/seed-0")[-1]["target_rank"] > 1
    imputer = TabJEPAImputer(tmp_path / "out/jepa/seed-0/final", method="latent", trust_code=True)
    assert np.isfinite(imputer.fit_transform(X_WITH_MISSING)).all()


def test_baseline_is_scored_again_when_its_args_change(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}})
    for submission_count, neighbor_count in enumerate((1, 9), start=1):
        neighbors = {
            "name": "sklearn.neighbors:KNeighborsRegressor",
            "args": {"n_neighbors": neighbor_count},
            "label": "neighbors",
        }
        baselines = json.dumps([neighbors, {"name": "histgb", "args": {"max_iter": 2}}])
        assert run_local_study(study_file, f"scoring.baselines={baselines}").exit_code == 0
        score_sums = {pd.read_csv(file)["score"].sum() for file in tmp_path.glob("out/_baselines/neighbors*")}
        assert len(score_sums) == submission_count
    custom_baseline = f"{EXAMPLES_DIRECTORY}/baseline.py:neighbours"
    assert run_cli("score", custom_baseline, "--out", tmp_path / "scores.csv").exit_code == 0


def test_components_share_modules_and_loss_term_reads_block_state_of_current_pass(tmp_path):
    (tmp_path / "recording.py").write_text(BLOCK_SOURCE)
    (tmp_path / "penalty.py").write_text(PENALTY_SOURCE)
    arm = {
        "model.block": "recording.py:RecordingBlock",
        "objective.terms.penalty": {"name": "penalty.py:compute_penalty", "args": {"scales": {"encoder.stack": 0.1}}},
        "optimizer.name": "penalty.py:build_radam",
    }
    result = run_local_study(write_study_file(tmp_path, {"a": arm}))
    assert result.exit_code == 0, result.stderr
    first, second = read_history(tmp_path / "out/a/seed-0")
    assert first["penalty_loss"] == second["penalty_loss"]  # RAdam does not change the weights in its first four steps
    assert first["train_penalty_loss"] != second["train_penalty_loss"]


def test_probe_freezes_encoder_weights_that_are_tied_to_its_head():
    recipe = make_tiny_recipe(model={"name": NANO_NETWORK})
    trained = make_network(recipe)
    probe = make_network(recipe, seed=1)
    probe.head[0].bias = probe.encoder.layers[0].mlp[0].bias
    probe.freeze_as(trained)
    assert all(map(torch.equal, probe.encoder.parameters(), trained.encoder.parameters()))
    assert not any(weight.requires_grad for weight in probe.encoder.parameters())
