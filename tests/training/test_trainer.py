"""The training loop: resuming, stopping and checkpoints."""

import json
from concurrent.futures import Future

import numpy as np
import pytest

from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.prior.table import pack_tables, unpack_tables
from tabjepa.storage import Location
from tabjepa.training.resume_state import load_resume_state
from tests.support.helpers import (
    JEPA_SETTINGS,
    KillingCallback,
    SimulatedKill,
    generate_batch_future,
    make_tiny_recipe,
    train_in_directory,
)
from tests.support.outcomes import read_history, read_outcome

RECIPE = make_tiny_recipe(JEPA_SETTINGS, checkpoints={"resume_every": 3, "snapshot_every": 5}, precision="auto")
PLATEAU_RECIPE = make_tiny_recipe(optimizer={"learning_rate": 1e-9}, stop={"patience": 3, "max_steps": 99})


class RecordingSource:
    """A `BatchSource` that keeps the steps of the training batches, and the content of all batches, that it serves."""

    def __init__(self):
        self.training_steps = []
        self.batches = []

    def __call__(self, key):
        future = generate_batch_future(key)
        self.batches.append(future.result())
        if not key.stream.held_out:
            self.training_steps.append(key.step)
        return future


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    train_in_directory(directory, RECIPE)
    return directory


def train_until_killed(directory, write_count, recipe=RECIPE):
    with pytest.raises(SimulatedKill):
        train_in_directory(directory, recipe, callback=KillingCallback(write_count))


def truncate_bytes(data):
    return data[: len(data) // 2]


def overwrite_one_byte(data):
    return data[:-9000] + b"x" + data[-8999:]


@pytest.mark.parametrize("write_count", range(12))
def test_run_killed_before_any_write_resumes_to_same_bits(uninterrupted_run, tmp_path, write_count):
    train_until_killed(tmp_path, write_count)
    train_in_directory(tmp_path, RECIPE)
    assert read_outcome(tmp_path) == read_outcome(uninterrupted_run)
    for snapshot in ("snapshots/step-000000005/model.safetensors", "snapshots/step-000000010/model.safetensors"):
        assert (tmp_path / snapshot).read_bytes() == (uninterrupted_run / snapshot).read_bytes()


def test_resumed_run_requests_only_remaining_batches(tmp_path):
    train_until_killed(tmp_path, 6)
    source = RecordingSource()
    train_in_directory(tmp_path, RECIPE, source=source)
    assert source.training_steps == [10, 11, 12]


@pytest.mark.parametrize("corrupt_bytes", [truncate_bytes, overwrite_one_byte])
def test_corrupt_resume_state_falls_back_to_previous(uninterrupted_run, tmp_path, corrupt_bytes):
    train_until_killed(tmp_path, 6)
    latest_file = max((tmp_path / "resume").iterdir())
    latest_file.write_bytes(corrupt_bytes(latest_file.read_bytes()))
    source = RecordingSource()
    train_in_directory(tmp_path, RECIPE, source=source)
    assert min(source.training_steps) == 7
    assert read_outcome(tmp_path) == read_outcome(uninterrupted_run)


def test_old_resume_states_are_pruned(uninterrupted_run):
    names = sorted(file.stem for file in (uninterrupted_run / "resume").iterdir())
    assert names == ["step-000000009", "step-000000012"]


def test_final_weights_depend_on_seeds_and_not_on_validations(uninterrupted_run, tmp_path):
    def train_final_weights(name, recipe, seed=0):
        train_in_directory(tmp_path / name, recipe, seed)
        return read_outcome(tmp_path / name)["final"]

    expected = read_outcome(uninterrupted_run)["final"]
    always_validating = make_tiny_recipe(JEPA_SETTINGS, stop={"every": 1}, precision="auto")
    assert train_final_weights("validating", always_validating) == expected
    other_seed = train_final_weights("seed", RECIPE, seed=1)
    other_initialization = train_final_weights("offset", RECIPE.model_copy(update={"init_seed_offset": 1}))
    assert len({expected, other_seed, other_initialization}) == 3


def test_arms_share_training_tables_and_seeds_share_validation_tables(tmp_path):
    runs = {"ds": (make_tiny_recipe(), 0), "jepa": (make_tiny_recipe(JEPA_SETTINGS), 0), "1": (make_tiny_recipe(), 1)}
    sources = {name: RecordingSource() for name in runs}
    results = [train_in_directory(tmp_path / name, *runs[name], sources[name]) for name in runs]
    ds_batches, jepa_batches, other_seed_batches = (source.batches for source in sources.values())
    assert len(set(ds_batches)) == 2 + 12
    assert ds_batches == jepa_batches
    assert set(ds_batches) & set(other_seed_batches) == set(ds_batches[:2])
    assert len({result.constant_mse for result in results}) == 1


def test_run_that_learns_nothing_stops_at_plateau_as_collapse(tmp_path):
    result = train_in_directory(tmp_path, PLATEAU_RECIPE)
    assert (result.steps, result.stopped_by, result.stop_reason) == (16, "plateau", "collapse")
    assert json.loads((tmp_path / "result.json").read_text()) == result.to_dict()
    assert train_in_directory(tmp_path, PLATEAU_RECIPE, source=None) == result


@pytest.mark.parametrize("write_count", [4, 8], ids=["before the plateau", "at the plateau"])
def test_resumed_run_stops_at_same_plateau(tmp_path, write_count):
    train_until_killed(tmp_path, write_count, PLATEAU_RECIPE)
    result = train_in_directory(tmp_path, PLATEAU_RECIPE)
    assert (result.steps, result.stopped_by) == (16, "plateau")


def test_both_arms_learn_and_follow_their_stop_settings(tmp_path):
    common = {
        "model": {"width": 32, "layers": 1, "code_width": 16},
        "prior": {"rows": [48, 48], "features": [6, 6], "batch_size": 4},
        "optimizer": {"learning_rate": 0.01},
        "validation": {"batches": 24},
    }
    ds_recipe = make_tiny_recipe(common, stop={"every": 100, "max_steps": 999, "patience": 2, "min_gain": 0.5})
    jepa_recipe = make_tiny_recipe(
        JEPA_SETTINGS, common, model={"predictor_layers": 1}, stop={"every": 133, "max_steps": 400}
    )
    results = [train_in_directory(tmp_path / "ds", ds_recipe), train_in_directory(tmp_path / "jepa", jepa_recipe)]
    assert [(result.steps, result.stop_reason) for result in results] == [(300, "plateau"), (400, "step_cap")]
    assert max(result.value_mse / result.constant_mse for result in results) < 0.9
    jepa_history = read_history(tmp_path / "jepa")
    assert [row["step"] for row in jepa_history] == [133, 266, 399, 400]
    assert jepa_history[-1]["target_rank"] > 10


def test_best_checkpoint_has_lowest_value_mse(tmp_path):
    recipe = make_tiny_recipe(optimizer={"learning_rate": 0.3}, stop={"every": 1}, checkpoints={"snapshot_every": 1})
    result = train_in_directory(tmp_path, recipe)
    best_step = min(read_history(tmp_path), key=lambda row: row["value_mse"])["step"]
    assert result.best_step == best_step < 12
    best_snapshot = tmp_path / f"snapshots/step-{best_step:09d}/model.safetensors"
    assert read_outcome(tmp_path)["best"] == best_snapshot.read_bytes()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_non_finite_loss_stops_run_before_update(tmp_path):
    def generate_with_infinity(key):
        tables = unpack_tables(generate_batch_future(key).result())
        if key.step == 7:
            tables[0].values[:, 0] = np.inf
        future = Future()
        future.set_result(pack_tables(tables))
        return future

    result = train_in_directory(tmp_path, RECIPE, source=generate_with_infinity)
    assert (result.steps, result.stop_reason) == (6, "divergence")
    assert not (tmp_path / "final").exists()
    state, tensors = load_resume_state(Location.from_address(max((tmp_path / "resume").iterdir())))
    assert state.step == 6
    stored_tensors = [*tensors.values(), *load_checkpoint(tmp_path / "best").parameters()]
    assert all(tensor.isfinite().all() for tensor in stored_tensors)
