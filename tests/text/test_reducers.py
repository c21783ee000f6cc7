"""Every reducer keeps the signal within its budget, and leaks no labels."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import cross_val_score

from tabjepa import TabJEPAClassifier
from tabjepa.text import NgramEmbedder
from tabjepa.text.pipeline import REDUCERS, make_reducer

SIGNAL_COLUMN = 17


@pytest.fixture
def random_text_and_labels():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word_id}" for word_id in row) for row in rng.integers(500, size=(300, 30))]
    return pd.DataFrame({"text": texts}), rng.permutation(300) % 2


@pytest.mark.parametrize("name", REDUCERS)
@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_reducer_keeps_signal_within_budget(name, to_matrix, task):
    features = np.random.default_rng(0).standard_normal((300, 40))
    features[:, SIGNAL_COLUMN] *= 5
    signal = features[:, SIGNAL_COLUMN]
    target = np.digitize(signal, [-2, 2]) if task == "classification" else signal

    reducer = make_reducer(name, 3).fit(to_matrix(features[:200]), target[:200])
    reduced_features = reducer.transform(to_matrix(features[200:]))

    assert reduced_features.shape[1] <= 3
    assert max(abs(np.corrcoef(column, signal[200:])[0, 1]) for column in reduced_features.T) > 0.9
    constant_features = to_matrix(np.ones((300, 4)))
    assert not make_reducer(name).fit_transform(constant_features, target).any()


@pytest.mark.parametrize("name", REDUCERS)
def test_random_labels_score_at_chance(name, random_text_and_labels):
    classifier = TabJEPAClassifier(text_reducer=name, text_columns=["text"], max_features=40)
    assert 0.41 < cross_val_score(classifier, *random_text_and_labels, cv=3).mean() < 0.59


@pytest.mark.parametrize("name", ["ttest", "lasso"])
def test_selection_on_all_rows_scores_above_chance(name, random_text_and_labels):
    """The control of the previous test: it would detect a leak."""
    table, labels = random_text_and_labels
    leaky_features = make_reducer(name, 40).fit_transform(NgramEmbedder().fit_transform(table), labels)
    assert cross_val_score(TabJEPAClassifier(), leaky_features, labels, cv=3).mean() > 0.65
