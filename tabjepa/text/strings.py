"""Normalization of text cells, word counting, and detection of free-text columns."""

import html
import math
import re
import string
import unicodedata

import numpy as np
import pandas as pd

MAX_CELL_CHARACTERS = 10_000
MARKUP_TAG_PATTERN = re.compile(r"</?[A-Za-z]\w*(?:\s+[\w:-]+=[^<>]{0,500})?\s*/?>")
# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces, so each character counts as a word.
UNSPACED_CHARACTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
PUNCTUATION = re.escape(string.punctuation) + "\u060c\u061f\u0964\u2010-\u2027\u3000-\u303f«»¿¡"
# \w would split Indic and vocalized Arabic words at each combining mark.
WORD_PATTERN = rf"[{UNSPACED_CHARACTERS}]|[^\s{PUNCTUATION}{UNSPACED_CHARACTERS}]+"

# A column with up to this many distinct values is categorical, even if the values are phrases.
MAX_LEVEL_COUNT = 12
# The detection of free text inspects at most this many distinct values, and this many characters of each.
MAX_SAMPLED_VALUES = 1_000
MAX_SAMPLED_CHARACTERS = 200


def normalize_strings(column: pd.Series) -> list[str]:
    """Convert each cell to a truncated string without markup and with single spaces. A missing cell becomes ""."""
    indices, distinct_strings = pd.factorize(column.astype(object).map(_format_cell, na_action="ignore"))
    # The index of a missing value is -1, which selects the final "".
    normalized_strings = [*map(_normalize_string, distinct_strings), ""]
    return [normalized_strings[index] for index in indices]


def count_words(text: str) -> int:
    """Count the whitespace-separated tokens that have a letter and no digit, so that a code like AB-1234 is no word."""
    tokens = re.sub(f"([{UNSPACED_CHARACTERS}])", r" \1 ", text).split()
    return sum(any(map(str.isalpha, token)) and not any(map(str.isdigit, token)) for token in tokens)


def is_free_text(column: pd.Series) -> bool:
    """Return whether a column has many distinct strings, at least half of which have two or more words."""
    if column.dtype.kind not in "OU":
        return False
    distinct_strings = list(dict.fromkeys(cell for cell in column if isinstance(cell, str) and cell.strip()))
    if len(distinct_strings) <= max(1, min(MAX_LEVEL_COUNT, len(column) / 2)):
        return False
    stride = math.ceil(len(distinct_strings) / MAX_SAMPLED_VALUES)
    sample = [_normalize_string(text)[:MAX_SAMPLED_CHARACTERS] for text in distinct_strings[::stride]]
    return bool(np.mean([count_words(text) >= 2 for text in sample]) >= 0.5)


def _format_cell(cell: object) -> str:
    """Format 7.0 as "7", because a batch of text cells that are all numeric or missing can arrive as floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _normalize_string(text: str) -> str:
    text = html.unescape(MARKUP_TAG_PATTERN.sub(" ", text[:MAX_CELL_CHARACTERS]))
    return " ".join(unicodedata.normalize("NFKC", text).split())
