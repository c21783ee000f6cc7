"""Estimators that an earlier release pickled predict as they did."""

import collections
import gc
import io
import json
import pickle
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.tree import _tree

from tabjepa import TabJEPARegressor
from tabjepa.migrations.pickle_table import CURRENT_PATHS, MIGRATIONS_BY_CLASS
from tests.estimators.cases import list_pickled_objects
from tests.released.observations import observe_estimator
from tests.released.recording.estimators import list_common_cases, list_later_cases
from tests.released.recording.tables import make_table
from tests.released.support import assert_matches, read_expected

# The fixtures hold scikit-learn objects of the version that recorded them, and test rows with unseen categories.
pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning", "ignore::tabjepa.errors.ReadingWarning"
)
TOLERANCE = 1e-4
CASES = [(commit, name) for commit in ("708e0a1", "02389b7") for name in read_expected(commit)["pickles"]]
LOADING_SCRIPT = """
import json, pickle, sys
import pandas as pd

estimator = pickle.loads(open(sys.argv[1], "rb").read())
print(json.dumps(estimator.predict_proba(pd.read_parquet(sys.argv[2])).tolist()))
"""
# These attributes of an estimator are read only during `fit`.
FIT_ONLY_ATTRIBUTES = {"_checkpoint_directory", "_default_max_rows", "_default_max_features"}


class CustomRegressor(TabJEPARegressor):
    """A user's subclass, whose name the import hook never sees."""


class RedirectingUnpickler(pickle.Unpickler):
    """Loads a regressor as a `CustomRegressor`, and records the paths that the pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.paths = set()

    def find_class(self, module, name):
        self.paths.add(f"{module}:{name}")
        return CustomRegressor if name == "TabJEPARegressor" else super().find_class(module, name)


def collect_attribute_names(estimator):
    """Return the names of the attributes that are pickled of `estimator`, and of each of tabjepa's classes in it."""
    names = collections.defaultdict(set)
    for value in list_pickled_objects(estimator):
        if type(value).__module__.startswith("tabjepa.") and hasattr(value, "__dict__"):
            names[type(value).__name__] |= vars(value).keys() - FIT_ONLY_ATTRIBUTES
    return names


@pytest.mark.parametrize(("commit", "name"), CASES)
def test_pickle_predicts_as_recorded(get_stored_directory, commit, name):
    path = get_stored_directory(commit) / "pickles" / f"{name}.pkl"
    table = pd.read_parquet(path.with_suffix(".parquet"))
    expected = read_expected(commit)["pickles"][name]

    estimator = pickle.loads(path.read_bytes())
    saved_again = pickle.dumps(estimator)

    assert_matches(observe_estimator(estimator, table), expected, TOLERANCE)
    assert_matches(observe_estimator(pickle.loads(saved_again), table), expected, TOLERANCE)
    assert_matches(clone(estimator).get_params(), expected["parameters"], TOLERANCE)


@pytest.mark.parametrize(
    ("commit", "name", "is_saved_again"),
    [
        ("708e0a1", "many-classes", False),
        ("02389b7", "custom-study-components", False),
        ("02389b7", "custom-study-components", True),
    ],
)
def test_pickle_loads_in_process_that_imported_nothing(get_stored_directory, tmp_path, commit, name, is_saved_again):
    """Neither tabjepa's migrations nor the custom code are in memory before `pickle.loads` is called."""
    path = get_stored_directory(commit) / "pickles" / f"{name}.pkl"
    data = path.read_bytes()
    (tmp_path / "estimator.pkl").write_bytes(pickle.dumps(pickle.loads(data)) if is_saved_again else data)
    command = [sys.executable, "-c", LOADING_SCRIPT, tmp_path / "estimator.pkl", path.with_suffix(".parquet")]

    process = subprocess.run(command, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert_matches(json.loads(process.stdout), read_expected(commit)["pickles"][name]["predict_proba"], TOLERANCE)


def test_loading_old_trees_leaves_scikit_learn_unchanged_also_after_a_failure(get_stored_directory):
    tree_class = _tree.Tree
    data = (get_stored_directory("02389b7") / "pickles/long-regressor.pkl").read_bytes()

    estimator = pickle.loads(data)
    assert _tree.Tree is tree_class
    assert b"sklearn.tree" not in pickle.dumps(estimator)

    with pytest.raises((pickle.UnpicklingError, EOFError)):
        pickle.load(io.BytesIO(data[: data.index(b"max_depth")]))
    gc.collect()
    assert _tree.Tree is tree_class


@pytest.mark.parametrize(("commit", "name"), CASES)
def test_table_lists_every_class_in_pickle(get_stored_directory, commit, name):
    unpickler = RedirectingUnpickler((get_stored_directory(commit) / "pickles" / f"{name}.pkl").read_bytes())
    unpickler.load()
    paths = {path for path in unpickler.paths if path.startswith("tabjepa.")}
    assert not paths - CURRENT_PATHS.keys() - MIGRATIONS_BY_CLASS.keys()


@pytest.mark.parametrize("commit", ["708e0a1", "02389b7"])
def test_pickled_subclass_predicts_as_recorded(get_stored_directory, commit):
    path = get_stored_directory(commit) / "pickles/long-regressor.pkl"

    estimator = RedirectingUnpickler(path.read_bytes()).load()

    assert isinstance(estimator, CustomRegressor)
    observed = observe_estimator(estimator, pd.read_parquet(path.with_suffix(".parquet")))
    assert_matches(observed, read_expected(commit)["pickles"]["long-regressor"], TOLERANCE)


@pytest.mark.parametrize("name", list_common_cases(shipped_row_count=80) | list_later_cases())
def test_upgraded_objects_have_same_attributes_as_newly_fitted_ones(get_stored_directory, monkeypatch, name):
    """This fails if an attribute is renamed without a migration, even if no recorded prediction reads it."""
    monkeypatch.chdir(get_stored_directory("02389b7"))
    case = (list_common_cases(shipped_row_count=80) | list_later_cases())[name]
    table = pd.concat([make_table(case.row_count, seed=0)] * case.repeat_count, ignore_index=True)
    fitted = case.estimator.fit(table[case.columns], table[case.target] if case.target else None)

    with open(f"pickles/{name}.pkl", "rb") as file:
        upgraded = pickle.load(file)

    # Prediction fills cached properties.
    for estimator in (fitted, upgraded):
        estimator.embed(table[case.columns].head())
    assert collect_attribute_names(upgraded) == collect_attribute_names(fitted)
