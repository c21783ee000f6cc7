"""Base batches that serve several steps, and the preparation of steps in the background."""

import shutil
import threading
from collections import Counter
from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.prior.sampling import BatchKey, derive_batch, draw_shape, make_batch, make_packed_batch, make_table
from tabjepa.prior.table import unpack_tables
from tabjepa.randomness import Stream
from tabjepa.training import data_loader
from tabjepa.training.batches import mask_batch
from tabjepa.training.data_loader import iterate_tables, request_base_batches
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    SimulatedKill,
    generate_batch_future,
    make_tiny_recipe,
    run_local_study,
    train_in_directory,
    write_study_file,
)
from tests.support.outcomes import read_outcome


@given(reuse=st.integers(1, 9), first_step=st.integers(1, 40), prefetch=st.integers(1, 4))
def test_base_batch_is_requested_once_and_never_serves_consecutive_steps(reuse, first_step, prefetch):
    requested_steps = []

    def record_request(key):
        requested_steps.append(key.step)
        return Future()

    recipe = make_tiny_recipe(prior={"reuse": reuse, "batch_size": 1}, compute={"prefetch": prefetch})
    steps = range(first_step, first_step + 3 * reuse * reuse)
    list(request_base_batches(record_request, recipe, Stream(0), steps))
    base_keys = [BatchKey(recipe.prior, Stream(0), step).base_key for step in steps]
    assert sorted(requested_steps) == sorted({key.step for key in base_keys})
    assert max(Counter(base_keys).values()) == reuse
    for start in range(len(base_keys) - reuse):
        assert len(set(base_keys[start : start + reuse])) == reuse


@given(step=st.integers(1, 200), reuse=st.integers(2, 8))
def test_derived_table_is_subset_of_base_table_with_target_last(step, reuse):
    key = BatchKey(make_tiny_recipe(prior={"reuse": reuse, "missing_share": 0}).prior, Stream(0), step)
    shape = draw_shape(key)
    base_batch = make_packed_batch(key.base_key)
    pairs = zip(derive_batch(key, base_batch), unpack_tables(base_batch), strict=True)
    for position, (table, base_table) in enumerate(pairs):
        assert table.values.shape == (shape.row_count, shape.feature_count + 1)
        assert table.class_count == base_table.class_count
        assert np.array_equal(table.values, make_table(key, position).values)
        for row in table.values:
            assert any(row[-1] == base_row[-1] and {*row[:-1]} <= {*base_row[:-1]} for base_row in base_table.values)


@pytest.mark.parametrize("shapes", ["uniform", "features_first"])
def test_steps_that_share_base_batch_get_different_tables(shapes):
    prior = make_tiny_recipe(prior={"reuse": 4, "shapes": shapes, "missing_share": 0}).prior
    first_key = BatchKey(prior, Stream(0), 8)
    second_key = BatchKey(prior, Stream(0), 13)
    assert first_key.base_key == second_key.base_key
    assert not np.array_equal(make_batch(first_key)[0].values, make_batch(second_key)[0].values)


@pytest.mark.parametrize("shapes", ["uniform", "features_first"])
def test_reuse_does_not_change_validation_tables(shapes):
    def load_validation_tables(reuse):
        recipe = make_tiny_recipe(prior={"reuse": reuse, "shapes": shapes, "missing_share": 0})
        return next(iterate_tables(generate_batch_future, recipe, recipe.validation.make_stream(0), range(1, 2)))

    for table, expected in zip(load_validation_tables(4), load_validation_tables(1), strict=True):
        assert np.array_equal(table.values, expected.values)


def test_run_with_reuse_resumes_to_same_bits(tmp_path):
    def generate_or_kill(key):
        if key.step == 8 and not key.stream.held_out:
            raise SimulatedKill
        return generate_batch_future(key)

    recipe = make_tiny_recipe(prior={"reuse": 3}, compute={"prefetch": 1}, stop={"max_steps": 24})
    with pytest.raises(SimulatedKill):
        train_in_directory(tmp_path / "killed", recipe, source=generate_or_kill)
    assert list((tmp_path / "killed/resume").iterdir())
    train_in_directory(tmp_path / "killed", recipe)
    train_in_directory(tmp_path / "uninterrupted", recipe)
    assert read_outcome(tmp_path / "killed") == read_outcome(tmp_path / "uninterrupted")


def test_masking_runs_off_training_thread_and_propagates_errors(tmp_path, monkeypatch):
    masking_threads = []

    def record_thread_and_mask(tables, positions, stream, step, *arguments):
        masking_threads.append(threading.current_thread())
        if step == 7:
            raise ValueError("invalid mask")
        return mask_batch(tables, positions, stream, step, *arguments)

    monkeypatch.setattr(data_loader, "mask_batch", record_thread_and_mask)
    with pytest.raises(ValueError, match="invalid mask"):
        train_in_directory(tmp_path, make_tiny_recipe())
    assert len(masking_threads) >= 7
    assert threading.current_thread() not in masking_threads


def test_loader_processes_give_same_run_as_thread_with_custom_policy(tmp_path, monkeypatch):
    shutil.copy(EXAMPLES_DIRECTORY / "mask.py", tmp_path)
    arm = {"masking": {"policies": ["mask.py:gappy_rows", "target"]}, "model": {"kernels": ["gaussian"]}}
    file = write_study_file(tmp_path, {"a": arm}, prior={"reuse": 2})
    assert run_local_study(file, output_directory=tmp_path / "thread").exit_code == 0
    monkeypatch.setattr(data_loader, "_should_use_processes", lambda distributed: True)
    monkeypatch.setattr(data_loader, "mask_batch", None)  # so that masking in this process would fail
    assert run_local_study(file, output_directory=tmp_path / "processes").exit_code == 0
    assert read_outcome(tmp_path / "processes/a/seed-0") == read_outcome(tmp_path / "thread/a/seed-0")
