"""Embedders, their vector cache, and the detection of free text."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tabjepa import InputError, TabJEPAClassifier
from tabjepa.text import FastTextEmbedder, NgramEmbedder, RidgeReducer, SentenceEmbedder
from tabjepa.text.pipeline import make_embedder
from tabjepa.text.reducers import to_dense
from tabjepa.text.strings import is_free_text
from tabjepa.text.vector_cache import embed_with_cache
from tabjepa.textbench.counterexamples import NEUTRAL_WORDS
from tests.text.reviews import TEST_LABELS, TEST_TABLE, TRAIN_LABELS, TRAIN_TABLE

MARKUP_CELL = "<b>bold</b> &amp; 😀"
MISSING_CELLS = ["", "  ", None, np.nan, pd.NA]
EDGE_CASE_CELLS = [*MISSING_CELLS, 7, "東京の天気", "नमस्ते दुनिया", MARKUP_CELL, "a\nb\0", "x y" * 10**5]


@pytest.fixture(scope="session")
def fasttext_model_path(tmp_path_factory):
    """Train a small model with the real library."""
    import fasttext

    directory = tmp_path_factory.mktemp("fasttext")
    corpus_path = directory / "corpus.txt"
    model_path = directory / "model.bin"
    lines = [f"__label__{label} {text}" for text, label in zip(TRAIN_TABLE["review"], TRAIN_LABELS, strict=True)]
    corpus_path.write_text("\n".join(lines))
    model = fasttext.train_supervised(
        str(corpus_path), dim=16, epoch=30, minn=3, maxn=4, bucket=500, thread=10, verbose=0
    )
    model.save_model(str(model_path))
    return model_path


@pytest.fixture(params=["ngram", "chars", "gap", "fasttext", "bert"])
def embedder(request, fasttext_model_path):
    if request.param == "gap":
        # With fewer topics than the reviews have words, the label's word would share a topic.
        return make_embedder("gap").set_params(n_components=2 * len(NEUTRAL_WORDS))
    if request.param == "fasttext":
        return make_embedder(f"fasttext:{fasttext_model_path}")
    return make_embedder(request.param)


def test_embedder_preserves_label_through_pipeline_and_pickle(embedder):
    pipeline = make_pipeline(embedder, RidgeReducer(), StandardScaler(), LogisticRegression())
    pipeline.fit(TRAIN_TABLE["review"], TRAIN_LABELS)
    restored_pipeline = pickle.loads(pickle.dumps(pipeline))
    assert restored_pipeline.score(TEST_TABLE["review"], TEST_LABELS) > 0.9


def test_embedder_handles_edge_case_cells(embedder):
    table = pd.DataFrame({"edge cases": EDGE_CASE_CELLS * 2, "constant": "one string", "empty": None}, dtype=object)
    features = to_dense(embedder.fit_transform(table))
    assert np.isfinite(features).all()
    np.testing.assert_allclose(features[: len(MISSING_CELLS)], [features[0]] * len(MISSING_CELLS), atol=1e-4)
    # The empty, Japanese, Hindi and markup cells.
    assert len(np.unique(features[[0, 6, 7, 8]].round(3), axis=0)) == 4

    text_features = to_dense(embedder.transform([["bold & 😀", "", ""]]))
    markup_features = to_dense(embedder.transform([[MARKUP_CELL, "", ""]]))
    np.testing.assert_allclose(text_features, markup_features, atol=1e-4)


def test_ngrams_tokenize_scripts_without_spaces_or_with_combining_marks():
    embedder = NgramEmbedder().fit(["東京の天気", "京都の天気", "नमस्ते दुनिया", "नमस्ते दोस्त"])
    assert {"天 気", "नमस्ते"} <= set(embedder.models_[0].vocabulary_)


def test_only_pretrained_embedder_relates_synonyms():
    words = ["wonderful", "marvelous", "atrocious"]
    vector, synonym_vector, antonym_vector = SentenceEmbedder().fit_transform(words)
    assert vector @ synonym_vector > vector @ antonym_vector + 0.2
    assert NgramEmbedder().fit(words[:1] * 2).transform(words[1:]).nnz == 0


def test_embedder_matches_columns_by_name():
    table = TRAIN_TABLE[["review"]].assign(other="some words")
    embedder = NgramEmbedder().fit(table)
    features = embedder.transform(table)
    assert (embedder.transform(table.iloc[:, ::-1]) != features).nnz == 0
    assert len(embedder.get_feature_names_out()) == features.shape[1]


@given(batches=st.lists(st.lists(st.text(max_size=3), min_size=1), min_size=1, max_size=3), model_id=st.uuids())
def test_each_distinct_string_is_embedded_once(batches, model_id):
    computed_strings = []

    def compute_vectors(strings):
        computed_strings.extend(strings)
        return np.array([[sum(map(ord, text))] for text in strings])

    for strings in batches:
        vectors = embed_with_cache(str(model_id), strings, compute_vectors)
        assert vectors.tolist() == [[sum(map(ord, text))] for text in strings]
    assert len(computed_strings) == len(set(computed_strings))


@pytest.mark.parametrize(
    ("file_name", "expected_error"),
    [("invalid.bin", "cannot load the text model"), ("absent.bin", "neither an existing path")],
)
def test_unusable_model_file_is_rejected(tmp_path, file_name, expected_error):
    (tmp_path / "invalid.bin").write_text("not a model")
    with pytest.raises(InputError, match=expected_error):
        FastTextEmbedder(tmp_path / file_name).fit_transform(["a"])


def test_missing_library_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skrub", None)
    with pytest.raises(InputError, match=r'pip install "\.\[text\]"'):
        TabJEPAClassifier(text="gap").fit(TRAIN_TABLE, TRAIN_LABELS)


@pytest.mark.parametrize(
    ("make_cell", "expected"),
    [
        ("a fine day number {}".format, True),
        ("今日は天気がいい{}".format, True),
        ("SKU-{} B".format, False),
        ("user{}@example.org".format, False),
        ("2020-01-01 10:{:02}".format, False),
        (lambda row: ("New York", "Los Angeles")[row % 2], False),
        (lambda row: "one repeated string", False),
        (float, False),
    ],
)
def test_free_text_is_distinguished_from_codes(make_cell, expected):
    assert is_free_text(pd.Series([None, *map(make_cell, range(50))])) == expected
