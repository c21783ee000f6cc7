"""Loading studies from files, dictionaries and bundled names."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tabjepa.errors import InputError
from tabjepa.study.loading import load_study
from tabjepa.study.trees import flatten_tree
from tabjepa.study.validation import validate_settings
from tabjepa.training.recipe import Recipe
from tests.support.helpers import EXAMPLES_DIRECTORY, SMOKE_STUDY, run_cli
from tests.support.processes import REPOSITORY_ROOT

STUDY_FILES = sorted([*REPOSITORY_ROOT.glob("jobs/*.yaml"), *REPOSITORY_ROOT.glob("experiments/*.yaml")])


@pytest.mark.parametrize("study_file", STUDY_FILES, ids=lambda path: path.stem)
def test_plan_lists_all_runs_of_bundled_study(study_file):
    result = run_cli("plan", study_file)
    assert result.exit_code == 0, result.stderr
    assert all(run.name in result.stdout for run in load_study(study_file).runs)


def test_paper_study_has_values_of_paper():
    ds, jepa = (flatten_tree(recipe.model_dump()) for recipe in load_study("paper").arms.values())
    expected_common_values = {
        "model.layers": 6,
        "model.heads": 8,
        "model.width": 256,
        "model.bins": 32,
        "model.head_reads": "encoder",
        "prior.name": "graph",
        "optimizer.learning_rate": 5e-4,
        "stop.every": 250,
        "stop.patience": 80,
        "stop.min_gain": 0.002,
        "objective.ema_decay": 0.996,
    }
    assert expected_common_values.items() <= jepa.items()
    assert {key: value for key, value in jepa.items() if value != ds[key]} == {
        "model.predictor_layers": 4,
        "objective.latent_weight": 1.0,
        "masking.policies": ("cells", "columns", "rectangles"),
        "masking.warmup_steps": 4000,
        "validation.batches": 8,
    }


def test_manual_lists_every_key():
    study = load_study(SMOKE_STUDY)
    manual = (REPOSITORY_ROOT / "docs/reference/configuration.md").read_text()
    keys = flatten_tree(study.settings.model_dump() | study.arms["ds"].model_dump())
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_file_combines_extends_dotted_keys_overrides_and_removed_arms(tmp_path):
    study_file = tmp_path / "custom.yaml"
    study_file.write_bytes(
        f"\ufeffextends: {SMOKE_STUDY}\r\nmodel.width: 48\r\narms:\r\n  ds: false\r\n  control:\r\n".encode()
    )

    study = load_study(study_file, ["seeds=[3, 1]", "optimizer.learning_rate=1e-2", "arms.jepa.stop.every=7"])

    assert study.settings.name == "custom"
    assert [run.name for run in study.runs] == ["jepa/seed-3", "control/seed-3", "jepa/seed-1", "control/seed-1"]
    values = [
        (recipe.model.width, recipe.model.heads, recipe.optimizer.learning_rate, recipe.stop.every)
        for recipe in study.arms.values()
    ]
    assert values == [(48, 2, 0.01, 7), (48, 2, 0.01, 10)]


def test_bundled_name_loads_same_study_as_its_path():
    assert load_study("smoke") == load_study(str(SMOKE_STUDY)) == load_study(SMOKE_STUDY)


def test_dictionary_loads_same_study_as_equivalent_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prior.py").write_bytes((EXAMPLES_DIRECTORY / "prior.py").read_bytes())
    Path("study.yaml").write_text(
        "extends: smoke\n"
        "seeds: [0, 1]\n"
        "model.width: 48\n"
        "search: {optimizer.learning_rate: [0.1, 0.2]}\n"
        "arms: {ds: false, custom: {prior: {name: 'prior.py:table', args: {a.b: {c.d: 1}}}}}"
    )
    dictionary = {
        "extends": Path("smoke"),
        "seeds": range(2),
        "model.width": np.int64(48),
        "search": {"optimizer.learning_rate": (0.1, 0.2)},
        "arms": {"ds": False, "custom": {"prior": {"name": "prior.py:table", "args": {"a.b": {"c.d": 1}}}}},
    }
    original = repr(dictionary)

    study = load_study(dictionary, ["stop.every=3"])

    assert study == load_study("study.yaml", ["stop.every=3"])
    assert study.arms["custom"].prior.args == {"a.b": {"c.d": 1}}
    assert repr(dictionary) == original


def test_single_string_of_overrides_is_rejected():
    with pytest.raises(InputError, match="overrides should be a list"):
        load_study("smoke", "seeds=[1]")


def test_validation_reads_no_file_and_loading_resolves_components():
    values = {"prior": {"name": "tables", "folder": "absent"}, "optimizer": {"name": "absent.py:make_optimizer"}}
    recipe = validate_settings(Recipe, values)
    assert (recipe.prior.sha256, recipe.optimizer.sha256) == (None, None)

    with pytest.raises(InputError, match=r"absent.*\(in the arm a\)"):
        load_study({"arms": {"a": values}})
    prior = load_study({"arms": {"a": {"prior.name": f"{EXAMPLES_DIRECTORY}/prior.py:table"}}}).arms["a"].prior
    assert prior.name == "prior.py:table"
    assert prior.sha256 is not None


def test_bundled_studies_keep_values_of_first_edition():
    quickstart = load_study("quickstart", first_edition=True)
    assert quickstart.settings.seeds == (0,)
    assert quickstart.arms["ds"].stop.max_steps == 1000
    assert load_study("seeds", first_edition=True).settings.scoring.suite == "builtin"


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("stop.max_step=5", "unknown key 'stop.max_step'; the nearest valid one is 'stop.max_steps'"),
        ("max_steps=5", "nearest valid one is 'stop.max_steps'"),
        ("optimiser.learning_rate=1", "nearest valid one is 'optimizer.learning_rate'"),
        ("arms.jepa.model.widht=8", "nearest valid one is 'model.width' (in the arm jepa)"),
        ("seed=1", "nearest valid one is 'seeds'"),
        ("seeds=3", "seeds: should be a list"),
        ("seeds=[1, 1]", "twice"),
        ("seeds=[-1]", "seeds: should be greater than or equal to 0"),
        ("seeds=[1", "not valid YAML"),
        ("stop.every=0", "stop.every: should be greater"),
        ("stop.every=true", "stop.every: must be a number"),
        ("optimizer.learning_rate=.nan", "finite"),
        ("model.heads=5", "not a multiple of heads"),
        ("arms.ds.model.blend=false", "(in the arm ds)"),
        ("prior.name=grpah", "'graph'"),
        ("prior.rows=[64, 32]", "[lowest, highest]"),
        ("prior.max_cells=10", "max_cells is 10"),
        ("objective.latent_weight=1", "needs a predictor"),
        ("workers=9", "only 4 tables"),
        ("arms.ds.seeds=[1]", "applies to the whole study"),
        ("arms.a/b={}", "is used as a directory name"),
        ("arms.DS={}", "letter case"),
        ("scoring.suite=absent", "with an index.csv"),
        ("tracking.uri=localhost:5000", "tracking.uri should be"),
        ("workers", "KEY=VALUE"),
    ],
)
def test_invalid_setting_exits_with_code_2_and_writes_nothing(tmp_path, override, expected_message):
    result = run_cli("run", SMOKE_STUDY, "--out", tmp_path / "out", "--set", override)
    assert result.exit_code == 2
    assert list(tmp_path.iterdir()) == []
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "should hold keys"),
        ("seeds: [0]", "needs `arms`"),
        ("arms: {a: {}}\nseeds: [0]\nseeds: [1]", "'seeds' appears twice"),
        ("extends: study.yaml", "extends itself"),
        ("extends: absent.yaml", "absent.yaml: no such study file"),
        ("arms: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("extends: smoke\narms:\n  lr0.001: {optimizer.learning_rate: 0.001}", r"the arm name 'lr0\.001'"),
    ],
)
def test_invalid_study_file_is_rejected_with_cause(tmp_path, content, expected_message):
    (tmp_path / "study.yaml").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        load_study(tmp_path / "study.yaml")


def test_invalid_setting_is_rejected_before_slow_imports(tmp_path):
    arguments = ["run", SMOKE_STUDY, "--out", tmp_path, "--set", "x=1"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tabjepa", *arguments], capture_output=True, text=True
    )
    imported_modules = {line.split()[-1] for line in process.stderr.splitlines()}
    assert process.returncode == 2
    assert "pydantic" in imported_modules
    assert not imported_modules & {"ray", "mlflow", "torch", "sklearn"}
    assert "Traceback" not in process.stderr
