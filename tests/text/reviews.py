"""Synthetic reviews whose label is given by one word of the text. The column `size` is noise."""

import numpy as np
import pandas as pd

from tabjepa.textbench.counterexamples import NEUTRAL_WORDS

LABEL_WORDS = ("dull", "lively")


def make_reviews(row_count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=row_count)
    texts = [" ".join(rng.permutation([LABEL_WORDS[label], *rng.choice(NEUTRAL_WORDS, 4)])) for label in labels]
    return pd.DataFrame({"size": rng.standard_normal(row_count), "review": texts}), labels


TRAIN_TABLE, TRAIN_LABELS = make_reviews(160, seed=0)
TEST_TABLE, TEST_LABELS = make_reviews(60, seed=1)
