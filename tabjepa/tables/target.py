"""Inference of a target column's task, and normalization of its class labels."""

import numpy as np
import pandas as pd

from tabjepa.tables.parsing.categories import compute_level_keys
from tabjepa.tables.parsing.cells import emit_reading_warning, format_examples

# A numeric target with more distinct values than this is inferred to be a regression.
MAX_INFERRED_CLASS_COUNT = 10
# An integer that fits int64 and has no leading zero or plus sign, optionally followed by ".0".
CANONICAL_INTEGER_PATTERN = r"(?:0|-?[1-9]\d{0,17})(?:\.0)?"


def infer_task(target: pd.Series) -> str:
    """Return "regression" for durations and numbers, except a few repeating integers, and else "classification"."""
    if target.dtype.kind == "m":
        return "regression"
    if not pd.api.types.is_numeric_dtype(target) or pd.api.types.is_bool_dtype(target):
        return "classification"
    max_class_count = min(MAX_INFERRED_CLASS_COUNT, max(2, len(target) // 2))
    if target.nunique() <= max_class_count and (target % 1 == 0).all():
        return "classification"
    return "regression"


def normalize_labels(labels: pd.Series) -> pd.Series:
    """Return class labels in the form in which predictions report them.

    Labels that are all integers become int64, and other floats become strings. Variants of a word that differ only in
    letter case or whitespace are replaced by the most frequent variant, with a warning.

    Args:
        labels: A column without missing values.
    """
    if pd.api.types.is_float_dtype(labels):
        are_integers = (labels % 1 == 0).all() and labels.abs().max() < 2**63
        return labels.astype(np.int64) if are_integers else labels.astype(object).map(repr)
    if not pd.api.types.is_string_dtype(labels) or isinstance(labels.dtype, pd.CategoricalDtype):
        return labels
    if labels.str.fullmatch(CANONICAL_INTEGER_PATTERN).all():
        return labels.str.removesuffix(".0").map(int).astype(np.int64)
    return _merge_label_variants(labels)


def _merge_label_variants(labels: pd.Series) -> pd.Series:
    variants = pd.Series(labels.value_counts().index)  # The most frequent comes first.
    keys = np.array(compute_level_keys(list(variants)), object)
    canonical_labels = variants.groupby(keys).transform("first")

    merged_variants = variants[canonical_labels.duplicated(keep=False)]
    if len(merged_variants):
        emit_reading_warning(
            f"the labels {format_examples(merged_variants)} differ only in letter case or spacing, "
            f"and are read as {format_examples(canonical_labels[merged_variants.index])}"
        )
    classes = canonical_labels.drop_duplicates()
    similar_classes = classes[classes.str.casefold().duplicated(keep=False)]
    if len(similar_classes):
        emit_reading_warning(
            f"the labels {format_examples(similar_classes)} differ only in letter case, and are separate classes"
        )
    return labels.map(dict(zip(variants, canonical_labels, strict=True)))
