"""The use of text columns by the estimators and by `tabjepa predict`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from tabjepa import TabJEPAClassifier, TabJEPARegressor
from tabjepa.text.pipeline import REDUCERS
from tests.support.helpers import run_cli
from tests.text.reviews import LABEL_WORDS, TEST_LABELS, TEST_TABLE, TRAIN_LABELS, TRAIN_TABLE


def test_text_is_used_by_default():
    classifier = TabJEPAClassifier().fit(TRAIN_TABLE, TRAIN_LABELS)
    assert classifier.text_columns_ == ["review"]
    assert classifier.score(TEST_TABLE, TEST_LABELS) == 1
    probabilities = classifier.predict_proba(TEST_TABLE)
    np.testing.assert_allclose(classifier.predict_proba(TEST_TABLE[3:4]), probabilities[3:4], atol=1e-5)
    assert np.isfinite(classifier.predict_proba(TEST_TABLE.assign(review=np.nan))).all()


@pytest.mark.parametrize("options", [{"text": None}, {"text_columns": []}, {"categorical": ["review"]}])
def test_text_can_be_disabled(options):
    classifier = TabJEPAClassifier(**options).fit(TRAIN_TABLE, TRAIN_LABELS)
    assert classifier.score(TEST_TABLE, TEST_LABELS) < 0.7


def test_scikit_learn_vectorizer_embeds_column_of_category_dtype():
    classifier = TabJEPAClassifier(text=TfidfVectorizer())
    classifier.fit(TRAIN_TABLE.astype({"review": "category"}), TRAIN_LABELS)
    assert classifier.score(TEST_TABLE, TEST_LABELS) == 1


def test_text_does_not_displace_structured_columns():
    regressor = TabJEPARegressor(max_features=12, text_reducer="ttest")
    regressor.fit(TRAIN_TABLE.assign(a=range(160)), TRAIN_LABELS)
    structured_columns = {index for index, name in enumerate(regressor.encoder_.codecs) if name != "review"}
    expected_column_count = 12 + len(regressor.ensemble_.step_features.thresholds)
    for view, _ in regressor.ensemble_.members_:
        assert structured_columns <= set(view.columns)
        assert len(view.columns) == expected_column_count


def test_auto_keeps_informative_text():
    classifier = TabJEPAClassifier(text="auto").fit(TRAIN_TABLE[:80], TRAIN_LABELS[:80])
    assert classifier.score(TEST_TABLE, TEST_LABELS) > 0.95
    assert classifier.text_trials_[-1].embedder is None


def test_auto_drops_uninformative_text():
    regressor = TabJEPARegressor(text="auto").fit(TRAIN_TABLE[:80], TRAIN_TABLE["size"][:80])
    assert regressor.text_embedder_ is None


def test_auto_chooses_characters_for_text_only_table_without_repeated_words():
    table = pd.DataFrame({"review": [f"item{row} {LABEL_WORDS[label]}{row}" for row, label in enumerate(TRAIN_LABELS)]})
    classifier = TabJEPAClassifier(text="auto", text_columns=["review"]).fit(table[:100], TRAIN_LABELS[:100])
    assert classifier.text_embedder_ == "chars"
    assert classifier.score(table[100:], TRAIN_LABELS[100:]) == 1


def test_embedder_list_is_tried_with_every_reducer():
    classifier = TabJEPAClassifier(text=["ngram"]).fit(TRAIN_TABLE[:80], TRAIN_LABELS[:80])
    assert {trial.reducer for trial in classifier.text_trials_} == {None, *REDUCERS}


def test_embedder_list_drops_uninformative_text():
    regressor = TabJEPARegressor(text=["ngram", "chars"], text_reducer="pca")
    regressor.fit(TRAIN_TABLE[:80], TRAIN_TABLE["size"][:80])
    assert regressor.text_embedder_ is None
    np.testing.assert_allclose(regressor.predict(TEST_TABLE.assign(review="")), regressor.predict(TEST_TABLE))


def test_predict_command_uses_text(tmp_path):
    TRAIN_TABLE.assign(label=TRAIN_LABELS).to_csv(tmp_path / "train.csv", index=False)
    TEST_TABLE.to_csv(tmp_path / "test.csv", index=False)
    result = run_cli("predict", tmp_path / "train.csv", tmp_path / "test.csv", "--target", "label")
    assert [int(line[0]) for line in result.stdout.splitlines()[1:]] == list(TEST_LABELS)
    assert "free text (ngram and ridge): review" in result.stderr
