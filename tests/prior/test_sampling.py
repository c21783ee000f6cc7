"""The synthetic priors: valid tables, reproducible bytes, and the documented distributions."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeClassifier

from tabjepa.prior import hard, scm
from tabjepa.prior.sampling import BatchKey, draw_shape, get_stream_name, make_batch, make_table
from tabjepa.prior.settings import PriorSettings
from tabjepa.prior.table import Table, pack_tables, unpack_tables
from tabjepa.randomness import Stream
from tests.support.helpers import run_cli

SMALL_SHAPES = {"rows": (48, 64), "features": (3, 8), "batch_size": 2}
PRINT_DIGESTS_SCRIPT = """
import hashlib
import sys

from tabjepa.prior.sampling import BatchKey, make_packed_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.randomness import Stream

print(*set("xy"))
for name in ("scm", "graph", "mixed"):
    prior = PriorSettings(name=name, rows=(48, 64), features=(3, 8), batch_size=2)
    for step in map(int, sys.argv[1:]):
        print(name, step, hashlib.sha256(make_packed_batch(BatchKey(prior, Stream(3), step))).hexdigest())
"""


def generate_tables(prior, step_count, stream=None):
    stream = stream or Stream(0)
    return [table for step in range(step_count) for table in make_batch(BatchKey(prior, stream, step))]


def assert_valid_table(table, key):
    shape = draw_shape(key)
    values = table.values
    assert values.dtype == np.float32
    assert len(values) == shape.row_count
    assert 2 <= values.shape[1] <= shape.feature_count + 1
    assert not np.isinf(values).any()
    assert not np.isnan(values).all(axis=0).any()
    assert values[:, -1].std() > 0
    assert bool(table.class_count) == shape.is_classification
    if table.class_count:
        assert table.class_count <= key.prior.max_classes
        assert set(values[:, -1]) == set(range(table.class_count))


@given(
    row_count=st.integers(16, 200),
    feature_count=st.integers(1, 40),
    max_classes=st.integers(2, 20),
    seed=st.integers(0, 2**32 - 1),
)
def test_scm_generates_valid_tables_of_any_shape(row_count, feature_count, max_classes, seed):
    prior = PriorSettings(rows=(row_count, row_count), features=(feature_count, feature_count), max_classes=max_classes)
    key = BatchKey(prior, Stream(seed), 1)
    for table in make_batch(key):
        assert_valid_table(table, key)
        assert table.values.shape[1] == feature_count + 1


@pytest.mark.parametrize("name", ["graph", "mixed"])
def test_tabicl_tables_are_valid_and_not_padded(name):
    prior = PriorSettings(name=name, missing_share=0, **SMALL_SHAPES)
    for step in range(4):
        key = BatchKey(prior, Stream(0), step)
        for table in make_batch(key):
            assert_valid_table(table, key)
            assert (table.values.std(axis=0) > 0).all()


def test_tabicl_restores_global_generators():
    def seed_generators():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    def draw_numbers():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seed_generators()
    expected = draw_numbers()
    seed_generators()
    make_table(BatchKey(PriorSettings(name="graph", **SMALL_SHAPES), Stream(0), 1), 0)
    assert draw_numbers() == expected


def test_batch_bytes_are_independent_of_process_hash_seed_and_step_order():
    set_orders = set()
    digests = []
    # These two hash seeds order the set {"x", "y"} differently.
    for hash_seed, steps in (("1", ["1", "2", "3"]), ("2", ["3", "2", "1"])):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", PRINT_DIGESTS_SCRIPT, *steps]
        set_order, *digest_lines = subprocess.check_output(command, env=environment, text=True).splitlines()
        set_orders.add(set_order)
        digests.append(sorted(digest_lines))
    assert len(set_orders) == 2
    assert digests[0] == digests[1]
    assert len({line.split()[-1] for line in digests[0]}) == 9


def test_tables_are_independent_of_batch_size():
    small_batch = make_batch(BatchKey(PriorSettings(**SMALL_SHAPES | {"batch_size": 2}), Stream(0), 5))
    large_batch = make_batch(BatchKey(PriorSettings(**SMALL_SHAPES | {"batch_size": 4}), Stream(0), 5))
    assert pack_tables(small_batch) == pack_tables(large_batch[:2])


def test_seeds_steps_and_held_out_streams_share_no_table():
    prior = PriorSettings(rows=(32, 32), features=(3, 3))
    streams = [Stream(0), Stream(1), Stream(0, held_out=True), Stream(1, held_out=True)]
    tables = [table for stream in streams for table in generate_tables(prior, 3, stream)]
    assert len({table.values.tobytes() for table in tables}) == len(tables)
    assert len({get_stream_name(prior, stream) for stream in streams}) == len(streams)


def test_default_shapes_match_the_paper():
    shapes = [draw_shape(BatchKey(PriorSettings(), Stream(0), step)) for step in range(3000)]
    assert min(shape.row_count for shape in shapes) == 128
    assert max(shape.row_count for shape in shapes) == 1024
    assert max(shape.feature_count for shape in shapes) == 100
    assert 65_000 < max(shape.row_count * (shape.feature_count + 1) for shape in shapes) <= 65_536
    assert np.mean([shape.is_classification for shape in shapes]) == pytest.approx(0.7, abs=0.03)


def test_default_missing_fraction_and_class_counts_match_the_paper():
    tables = generate_tables(PriorSettings(**SMALL_SHAPES), 300)
    assert np.mean([np.isnan(table.values).any() for table in tables]) == pytest.approx(0.3, abs=0.05)
    assert {table.class_count for table in tables} == {0, *range(2, 11)}


def test_scm_targets_are_learnable():
    prior = PriorSettings(rows=(256, 256), features=(4, 10), classification_share=0, missing_share=0)
    scores = []
    for table in generate_tables(prior, 3):
        train, test = np.split(table.values, 2)
        forest = ExtraTreesRegressor(20, min_samples_leaf=3, random_state=0).fit(train[:, :-1], train[:, -1])
        scores.append(r2_score(test[:, -1], forest.predict(test[:, :-1])))
    assert np.median(scores) > 0.3


def test_scm_filter_rejects_noise_and_accepts_dependence():
    rng = np.random.default_rng(0)
    columns = rng.standard_normal((6, 200))
    assert np.mean([scm.is_predictable(columns, rng.standard_normal(200), 0) for _ in range(100)]) < 0.1
    assert scm.is_predictable(columns, columns[2] ** 2, 0)
    assert scm.is_predictable(columns, (columns[0] > 0).astype(int), 2)


def test_packing_round_trips_tables_of_different_widths():
    tables = [Table(np.float32([[1, np.nan, 0], [2, 3, 1]]), 2), Table(np.float32([[4, 5], [6, 7]]), 0)]
    for original, unpacked in zip(tables, unpack_tables(pack_tables(tables)), strict=True):
        np.testing.assert_array_equal(unpacked.values, original.values)
        assert unpacked.class_count == original.class_count


def test_sample_command_writes_the_training_tables(tmp_path):
    output_path = tmp_path / "tables.npz"
    result = run_cli("sample", "--seed", 4, "--steps", 2, "--rows", 40, "--features", 3, "--out", output_path)
    assert "tables per CPU-second" in result.stdout
    expected = make_table(BatchKey(PriorSettings(rows=(40, 40), features=(3, 3)), Stream(4), 2), 7)
    np.testing.assert_array_equal(np.load(output_path)["step-2/table-7/values"], expected.values)


def test_sample_command_writes_png(tmp_path):
    assert run_cli("sample", "--rows", 64, "--out", tmp_path / "tables.png").exit_code == 0
    assert (tmp_path / "tables.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--prior", "grap"], "'graph'"), (["--rows", 3], "rows"), (["--steps", 99_999], "the limit is")],
)
def test_sample_command_rejects_invalid_input(tmp_path, arguments, message):
    result = run_cli("sample", "--out", tmp_path / "tables.npz", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_version_defaults_to_latest():
    assert PriorSettings().version == 2
    assert PriorSettings(name="graph").version == 1
    assert PriorSettings(version=1).version == 1
    with pytest.raises(ValueError, match="version is 2, but the latest version of graph is 1"):
        PriorSettings(name="graph", version=2)


@pytest.mark.parametrize(("version", "binary_fraction"), [(1, 0.5), (2, 1 / 9)])
def test_scm_versions_differ_in_binary_fraction(version, binary_fraction):
    prior = PriorSettings(version=version, rows=(256, 256), features=(3, 3), classification_share=1)
    is_binary = [table.class_count == 2 for table in generate_tables(prior, 50)]
    assert np.mean(is_binary) == pytest.approx(binary_fraction, abs=0.06)


def test_scm_versions_generate_identical_regression_tables():
    priors = [PriorSettings(version=version, classification_share=0, **SMALL_SHAPES) for version in (1, 2)]
    first, second = (pack_tables(make_batch(BatchKey(prior, Stream(0), 1))) for prior in priors)
    assert first == second


def is_pure_interaction(features, labels):
    def score_tree(features, **options):
        return DecisionTreeClassifier(**options).fit(features, labels).score(features, labels)

    best_stump_accuracy = max(score_tree(column[:, None], max_depth=1) for column in features.T)
    return best_stump_accuracy < 0.68 and score_tree(features, max_leaf_nodes=10) > 0.95


def test_hard_prior_has_zero_inflation_duplicate_rows_rare_classes_and_interactions():
    regression_tables = [hard.sample_table(np.random.default_rng(seed), 256, 6, 0) for seed in range(150)]
    binary_tables = [hard.sample_table(np.random.default_rng(seed), 256, 6, 2) for seed in range(150)]
    for features, _ in regression_tables + binary_tables:
        assert features.shape == (256, 6)
        assert np.isfinite(features).all()
    assert sum(np.mean(target == 0) > 0.2 for _, target in regression_tables) > 5
    assert sum(len(np.unique(features, axis=0)) < 200 for features, _ in regression_tables) > 5
    assert sum(np.bincount(labels).min() < 13 for _, labels in binary_tables) > 10
    assert any(is_pure_interaction(features, labels) for features, labels in binary_tables)


@given(
    seed=st.integers(0, 10**6),
    row_count=st.integers(16, 90),
    feature_count=st.integers(1, 9),
    max_classes=st.sampled_from([0, 2, 4]),
)
def test_hard_prior_generates_tables_of_any_shape(seed, row_count, feature_count, max_classes):
    features, target = hard.sample_table(np.random.default_rng(seed), row_count, feature_count, max_classes)
    assert features.shape == (row_count, feature_count)
    assert target.shape == (row_count,)
    assert np.isfinite(target).all()
    if max_classes:
        assert set(target) == set(range(target.max() + 1))
        assert target.max() < max_classes
    else:
        assert np.ptp(target) > 0
