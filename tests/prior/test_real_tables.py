"""Real tables as a prior."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets

from tabjepa.components.spec import resolve_components
from tabjepa.prior.process_pool import PriorProcessPool
from tabjepa.prior.real_tables import publish_tables
from tabjepa.prior.sampling import BatchKey, make_batch, make_packed_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.prior.table import unpack_tables
from tabjepa.randomness import Stream
from tabjepa.storage import Location
from tabjepa.tables.fingerprint import TableFingerprint
from tests.support.helpers import kill_at_write, make_tiny_recipe, run_cli, run_local_study, write_study_file
from tests.support.outcomes import read_outcome

MIXED_PRIOR = {"name": "tables", "folder": "tables", "mix": [{"name": "scm", "weight": 3}]}
ARMS = {"a": {"prior": MIXED_PRIOR}}


def make_frame(row_count, seed=0):
    """Return a table whose `label` has 14 classes, which are intervals of `size`."""
    rng = np.random.default_rng(seed)
    sizes = rng.permutation(row_count) + 0.5
    labels = [f"k{int(14 * size / row_count)}" for size in sizes]
    return pd.DataFrame({"size": sizes, "noise": rng.standard_normal(row_count), "label": labels})


def count_label_changes(episode, feature_index):
    sorted_labels = episode.values[episode.values[:, feature_index].argsort(), -1]
    return np.count_nonzero(np.diff(sorted_labels))


@pytest.fixture
def table_directory(tmp_path):
    directory = tmp_path / "tables"
    directory.mkdir()
    make_frame(200).to_csv(directory / "long.csv", index=False, sep=";")
    make_frame(20, seed=1).assign(label=["x", "y"] * 10).to_parquet(directory / "short.parquet")
    return directory


def test_episodes_are_distinct_rows_of_one_table_and_are_mixed_by_weight(table_directory):
    shapes = {"rows": [64, 64], "features": [5, 5], "missing_share": 0, "batch_size": 8, "max_classes": 4}
    prior = make_tiny_recipe(prior=MIXED_PRIOR | shapes | {"folder": str(table_directory), "target": "LABEL"}).prior
    packed_batches = [make_packed_batch(BatchKey(prior, Stream(0), step)) for step in range(50)]
    tables = [table for packed in packed_batches for table in unpack_tables(packed)]
    episodes = [table for table in tables if table.values.shape[1] == 3]
    assert len(episodes) / len(tables) == pytest.approx(1 / 4, abs=0.06)
    assert {episode.class_count for episode in episodes} == {2, 4}
    for episode in episodes:
        assert len(episode.values) in (20, 56, 57, 58, 59, 60)
        assert len(np.unique(episode.values, axis=0)) == len(episode.values)
        assert set(episode.values[:, -1]) == set(range(episode.class_count))
        if episode.class_count == 4:  # one of the two features is the size, which determines the label
            assert min(count_label_changes(episode, 0), count_label_changes(episode, 1)) == 3


def test_episodes_without_named_target_have_the_requested_task(table_directory):
    prior = make_tiny_recipe(prior={"name": "tables", "folder": str(table_directory), "classification_share": 0}).prior
    assert {table.class_count for table in make_batch(BatchKey(prior, Stream(0), 1))} == {0}


def test_directory_is_read_by_resolution_and_not_by_validation(tmp_path):
    prior = PriorSettings(name="tables", folder=str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="absent is not a directory"):
        resolve_components(prior)


def test_worker_process_reads_published_tables(table_directory, tmp_path):
    prior = resolve_components(PriorSettings(name="tables", folder=str(table_directory)))
    publish_tables(prior.sha256, Location.from_address(tmp_path / "store"))
    key = BatchKey(prior, Stream(0), 1)
    pool = PriorProcessPool(1)
    try:
        assert pool.generate_batch(key) == make_packed_batch(key)
    finally:
        pool.close()


def test_study_identifies_real_tables_by_content_and_resumes(table_directory, tmp_path):
    study_file = write_study_file(tmp_path, ARMS, cache={"gigabytes": 0})
    assert run_local_study(study_file, output_directory=tmp_path / "uninterrupted").exit_code == 0
    with kill_at_write(1, "resume"):
        run_local_study(study_file)
    moved_directory = table_directory.rename(tmp_path / "moved")
    assert run_local_study(study_file, f"arms.a.prior.folder={moved_directory}").exit_code == 0
    assert read_outcome(tmp_path / "out/a/seed-0") == read_outcome(tmp_path / "uninterrupted/a/seed-0")

    moved_directory.rename(table_directory)
    make_frame(199).to_csv(table_directory / "long.csv", index=False)
    assert "the content of tables has changed since the arm a began" in run_local_study(study_file).stderr


@pytest.mark.parametrize(
    "modify_frame",
    [
        lambda wine: wine.sample(frac=1, random_state=0).iloc[:, ::-1].set_axis(list("abcdefghijklmn"), axis=1),
        lambda wine: wine[::3].assign(target=lambda rows: "class " + rows["target"].astype(str)),
        lambda wine: wine[::2].reset_index().astype("float32"),
        lambda wine: wine.drop(columns=["ash", "hue"]),
        lambda wine: pd.concat([wine, wine + 0.123, wine + 0.456]),
    ],
    ids=["shuffled and renamed", "a third, relabeled", "half, with ids", "fewer columns", "more rows"],
)
def test_copy_of_scored_dataset_is_rejected(table_directory, tmp_path, modify_frame):
    wine = datasets.load_wine(as_frame=True).frame
    modify_frame(wine).to_csv(table_directory / "copy.tsv", sep="\t", index=False)
    study_file = write_study_file(tmp_path, ARMS)
    for result in (run_local_study(study_file), run_cli("plan", study_file)):
        assert result.exit_code == 2, result.stderr
        assert "copy.tsv holds the data of builtin/wine" in result.stderr
    assert not (tmp_path / "out").exists()


@given(
    row_count=st.integers(30, 300),
    column_count=st.integers(2, 8),
    level_count=st.sampled_from([2, 5, 10**6]),
    seed=st.integers(0, 99),
)
def test_fingerprint_matches_shuffled_table_and_not_unrelated_table(row_count, column_count, level_count, seed):
    rng = np.random.default_rng(seed)
    unrelated = pd.DataFrame(rng.integers(level_count, size=(row_count + 1, column_count)) / 7)
    original = pd.DataFrame(rng.integers(level_count, size=(row_count, column_count)) / 7)
    shuffled = original.sample(frac=1, random_state=0).iloc[:, ::-1]
    fingerprint = TableFingerprint.from_frame(original)
    assert not TableFingerprint.from_frame(unrelated).contains_table(fingerprint)
    assert TableFingerprint.from_frame(shuffled).contains_table(fingerprint)
