"""Binary tables whose label leaks into a text column, in ways that expose the weakness of each type of embedder."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.evaluation.datasets import Dataset
from tabjepa.report.tables import ReportTable
from tabjepa.textbench.datasets import FoldSplit, LabeledTable
from tabjepa.textbench.models import TextModel, open_text_model

TABLE_COUNT = 5
ROW_COUNT = 200
TEXT_FEATURE_COUNT = 32
DISTRACTOR_WORD_COUNT = 3
# With a rarer class, a model that ignores the text would already have a high accuracy.
MIN_CLASS_FRACTION = 0.2
LEAK_COLUMN = "leaked label"

# The cases are the column names of the scores.
NO_TEXT_CASE = "no text"
SYNONYM_CASE = "unseen synonyms"
RANDOM_WORDS_CASE = "among random words"
CONFLICTING_WORDS_CASE = "among conflicting words"
LEAK_CASES = ("complete leak", SYNONYM_CASE, RANDOM_WORDS_CASE, CONFLICTING_WORDS_CASE)

# These three are indexed by the class id.
LABEL_WORDS = ("negative", "positive")
TRAIN_SYNONYMS = (
    ["bad", "poor", "terrible", "awful", "dreadful", "lousy"],
    ["good", "great", "excellent", "wonderful", "superb", "fantastic"],
)
TEST_SYNONYMS = (["horrible", "atrocious", "abysmal", "rotten"], ["marvelous", "terrific", "splendid", "outstanding"])
NEUTRAL_WORDS = (
    "apple", "mountain", "girl", "window", "river", "pencil", "engine", "carpet", "violin", "harbour",
    "ladder", "butter", "planet", "sparrow", "ticket", "garden", "bottle", "forest", "camera", "bridge",
    "jacket", "island", "candle", "tractor", "pillow", "market", "rabbit", "kettle", "tunnel", "meadow",
)  # fmt: skip
SENTIMENT_WORDS = (
    "favourable", "charming", "cheerful", "pleasant", "hopeful", "delightful", "upbeat", "lovely", "joyful",
    "admirable", "sad", "gloomy", "nasty", "hostile", "hopeless", "miserable", "bitter", "harmful", "ugly", "dismal",
)  # fmt: skip
DISTRACTORS_BY_CASE = {RANDOM_WORDS_CASE: NEUTRAL_WORDS, CONFLICTING_WORDS_CASE: SENTIMENT_WORDS}

logger = logging.getLogger(__name__)


def select_binary_tables(datasets: Sequence[Dataset]) -> list[LabeledTable]:
    """Return the first `TABLE_COUNT` balanced binary tables, without their text columns.

    If there are fewer, other tables are added with their target binarized at its median.

    Raises:
        InputError: If no table has a sufficiently balanced target.
    """
    binary_tables = []
    binarized_tables = []
    for dataset in datasets:
        table = LabeledTable.from_dataset(dataset, ROW_COUNT)
        binary_table = _binarize_table(table)
        if not MIN_CLASS_FRACTION <= binary_table.target.mean() <= 1 - MIN_CLASS_FRACTION:
            continue
        if len(np.unique(table.target)) == 2:
            binary_tables.append(binary_table)
        else:
            binarized_tables.append(binary_table)
        if len(binary_tables) == TABLE_COUNT:
            break
    tables = binary_tables + binarized_tables
    if not tables:
        raise InputError(
            f"the suite has no table whose target splits into two classes with at least {MIN_CLASS_FRACTION:.0%} of "
            "the rows each"
        )
    return tables[:TABLE_COUNT]


def score_counterexamples(
    tables: Sequence[LabeledTable],
    embedders: Sequence[str],
    reducer: str,
    model_name: str,
    autogluon_python: str | None = None,
) -> Iterator[dict[str, object]]:
    """Fit on half of each table, and measure the accuracy on the other half.

    Args:
        tables: The result of `select_binary_tables`.
        embedders: The names of the embedders to compare.
        reducer: The name of the reducer.
        model_name: The model, as in `open_text_model`.
        autogluon_python: The interpreter that runs the model "autogluon".

    Yields:
        For each table and embedder, a record with the keys "embedder" and "table", and the accuracy of each case.
    """
    model = open_text_model(model_name, autogluon_python)
    for table in tables:
        logger.info("Scoring %s", table.name)
        split = next(table.iterate_folds(2))
        baseline_score = model.compute_score(split, split.structured_features)
        for embedder in embedders:
            leak_scores = {case: _score_leak(model, split, case, embedder, reducer) for case in LEAK_CASES}
            yield {"embedder": embedder, "table": table.name, NO_TEXT_CASE: baseline_score, **leak_scores}


def make_counterexamples_table(scores: pd.DataFrame) -> ReportTable:
    """Tabulate the records of `score_counterexamples` by embedder, each followed by its mean over tables."""
    cases = [NO_TEXT_CASE, *LEAK_CASES]
    records = []
    for embedder, embedder_scores in scores.groupby("embedder", sort=False):
        records += embedder_scores.to_dict("records")
        records.append({"embedder": embedder, "table": "mean", **embedder_scores[cases].mean()})
    notes = ["Accuracy on the held-out half of each table."]
    return ReportTable("Counterexamples", pd.DataFrame(records), notes, formats=dict.fromkeys(cases, ".1%"))


def _binarize_table(table: LabeledTable) -> LabeledTable:
    """Drop the text columns, and split the target at its median."""
    is_positive = table.target > np.median(table.target)
    if not is_positive.any():
        is_positive = table.target == table.target.max()
    frame = table.frame.drop(columns=table.text_columns)
    return replace(table, task="classification", frame=frame, target=is_positive.astype(int), text_columns=[])


def _score_leak(model: TextModel, split: FoldSplit, case: str, embedder: str, reducer: str) -> float:
    """Return the accuracy on `split` after adding the text column of `case`."""
    frame = split.table.frame.assign(**{LEAK_COLUMN: _generate_leak_text(case, split)})
    leaky_split = replace(split, table=replace(split.table, frame=frame, text_columns=[LEAK_COLUMN]))
    feature_budget = leaky_split.structured_features.train.shape[1] + TEXT_FEATURE_COUNT
    features = leaky_split.combine_features(leaky_split.embed_text(embedder), reducer, feature_budget)
    return model.compute_score(leaky_split, features)


def _generate_leak_text(case: str, split: FoldSplit) -> list[str]:
    """Return a string for each row of the table that reveals the row's class."""
    rng = np.random.default_rng(0)
    test_rows = set(split.test_rows)
    texts: list[str] = []
    for row, class_id in enumerate(split.table.target):
        if case == SYNONYM_CASE:
            synonyms = TEST_SYNONYMS if row in test_rows else TRAIN_SYNONYMS
            texts.append(rng.choice(synonyms[class_id]))
            continue
        words = [LABEL_WORDS[class_id]]
        if case in DISTRACTORS_BY_CASE:
            words.extend(rng.choice(DISTRACTORS_BY_CASE[case], DISTRACTOR_WORD_COUNT, replace=False))
        texts.append(" ".join(rng.permutation(words)))
    return texts
