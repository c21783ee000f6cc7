"""The plateau rule, the limits, and the label of a stop."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.training.early_stopping import PlateauStopper, classify_stop, count_remaining_patience
from tabjepa.training.recipe import StopSettings
from tests.support.helpers import make_tiny_recipe, train_in_directory
from tests.support.outcomes import read_metric_rows


def simulate_run(compute_mse, stop):
    """Return the step at which a run with this validation curve ends, and the reason."""
    stopper = PlateauStopper(stop)
    for step in range(stop.every, stop.max_steps + 1, stop.every):
        if stopper("trial", {"step": step, "value_mse": compute_mse(step)}):
            return step, stopper.get_stop_reason("trial")
    raise AssertionError("the run did not stop")


def test_default_rule_stops_20_000_steps_after_last_improvement():
    def compute_mse(step):
        insufficient_gain = 0.0019 if step > 160_000 else 0
        return 3 - 0.003 * min(step, 158_500) / 250 - insufficient_gain

    assert simulate_run(compute_mse, StopSettings()) == (178_500, "plateau")


def test_small_gains_count_once_they_add_up():
    stop = StopSettings(every=1, patience=5, max_steps=100)
    assert simulate_run(lambda step: 1 - 0.0005 * step * 0.99, stop) == (100, "step_cap")
    assert simulate_run(lambda step: 1 - 0.0003 * step, stop) == (6, "plateau")


@given(values=st.lists(st.floats(0, 2), min_size=1, max_size=30), patience=st.integers(1, 40))
def test_remaining_patience_falls_by_one_or_is_reset(values, patience):
    stop = StopSettings(patience=patience)
    history = [{"value_mse": value} for value in values]
    before = count_remaining_patience(history[:-1], stop)
    after = count_remaining_patience(history, stop)
    assert after in (max(before - 1, 0), patience)
    if values[-1] < min(values[:-1], default=9) - 0.0021:
        assert after == patience


def test_stopper_agrees_with_trainer_when_validations_are_repeated(tmp_path):
    recipe = make_tiny_recipe(optimizer={"learning_rate": 1e-9}, stop={"patience": 3, "max_steps": 99})
    result = train_in_directory(tmp_path, recipe)
    validations = {row["step"]: row for row in read_metric_rows(tmp_path)}
    stopper = PlateauStopper(recipe.stop)
    steps = [4, 8, 8, 8, 4, 12, 12, 16]
    decisions = [stopper("trial", validations[step]) for step in steps]
    assert decisions == [step == result.steps for step in steps] == [False] * 7 + [True]


def test_stopper_keeps_trials_separate():
    stopper = PlateauStopper(StopSettings(every=1, patience=2))
    decisions = {"flat": [], "improving": []}
    for step in (1, 2, 3):
        decisions["flat"].append(stopper("flat", {"step": step, "value_mse": 1.0}))
        decisions["improving"].append(stopper("improving", {"step": step, "value_mse": 1 / step}))
    assert decisions == {"flat": [False, False, True], "improving": [False, False, False]}
    assert stopper.get_stop_reason("flat") == "plateau"
    assert not stopper.stop_all()


def test_stopper_and_run_directory_import_neither_ray_nor_torch():
    code = "import sys, tabjepa.training.run_directory; assert not {'ray', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("reason", ["plateau", "step_cap"])
def test_stop_at_mean_predictor_error_is_collapse(reason):
    assert classify_stop(reason, {"value_mse": 0.936, "constant_mse": 0.949}) == "collapse"
    assert classify_stop(reason, {"value_mse": 1.2, "constant_mse": 0.949}) == "collapse"
    assert classify_stop(reason, {"value_mse": 0.92, "constant_mse": 0.949}) == reason
