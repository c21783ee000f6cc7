"""TextTabBench's measurable curation rules: real free text, and signal in both the text and the other columns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ttest_1samp

from tabjepa.errors import InputError
from tabjepa.estimators.text_selection import MIN_VALIDATION_ROWS, predict_held_out_rows
from tabjepa.report.tables import ReportTable
from tabjepa.tables.validation import encode_labels, validate_regression_target
from tabjepa.text.strings import count_words, is_free_text, normalize_strings

SIGNIFICANCE_LEVEL = 0.01
WORD_COUNT_SAMPLE_SIZE = 1_000


@dataclass(frozen=True)
class Finding:
    """The result of checking one curation rule.

    Attributes:
        rule: The rule's name.
        passed: Whether the table satisfies the rule.
        evidence: The measurement behind the result, as a phrase.
    """

    rule: str
    passed: bool
    evidence: str


def audit_table(
    features: pd.DataFrame,
    target: pd.Series,
    task: str,
    text_columns: Sequence[Hashable],
    checkpoint: str,
    embedder: str,
) -> list[Finding]:
    """Check a table against each rule.

    Args:
        features: The text columns and the structured columns.
        target: The target, without missing values.
        task: "classification" or "regression".
        text_columns: The names of the text columns.
        checkpoint: The checkpoint of the estimator that tests for signal.
        embedder: The name of the estimator's text embedder.

    Raises:
        InputError: If the table has too few rows, or the target is constant.
    """
    if len(target) < MIN_VALIDATION_ROWS or target.nunique() < 2:
        raise InputError(f"an audit needs {MIN_VALIDATION_ROWS} rows with a value of {target.name!r}, which must vary")
    from tabjepa.estimators.classification import TabJEPAClassifier
    from tabjepa.estimators.regression import TabJEPARegressor

    if task == "classification":
        target_values = encode_labels(target, len(target)).class_ids
    else:
        target_values = validate_regression_target(target, len(target))
    estimator_class = TabJEPAClassifier if task == "classification" else TabJEPARegressor
    text_estimator = estimator_class(checkpoint, n_estimators=1, text=embedder, text_columns=list(text_columns))
    structured_estimator = estimator_class(checkpoint, n_estimators=1, text=embedder, text_columns=[])

    free_text_names = [str(name) for name in text_columns if is_free_text(features[name])]
    free_text_evidence = ", ".join(free_text_names) or "only short codes or few distinct values"
    text_features = features[list(text_columns)]
    structured_features = features.drop(columns=list(text_columns))
    return [
        Finding("real free text", bool(free_text_names), free_text_evidence),
        _check_signal("signal in the text", text_estimator, text_features, target_values),
        _check_signal("signal in the structured columns", structured_estimator, structured_features, target_values),
    ]


def make_findings_table(findings: list[Finding]) -> ReportTable:
    """Tabulate the result of `audit_table`."""
    rows = [(finding.rule, "passes" if finding.passed else "fails", finding.evidence) for finding in findings]
    note = (
        f"Signal is a one-sided t-test over rows at p < {SIGNIFICANCE_LEVEL}. "
        "The rules on the task, accessibility and domain diversity are not checked."
    )
    return ReportTable("Curation rules", pd.DataFrame(rows, columns=["rule", "result", "evidence"]), [note])


def make_columns_table(features: pd.DataFrame, text_columns: Sequence[Hashable]) -> ReportTable:
    """Tabulate the nonempty cells, distinct values and mean word count of each text or categorical column."""
    rows = []
    for name, column in features.items():
        if name not in text_columns and pd.api.types.infer_dtype(column) not in ("string", "categorical"):
            continue
        strings = pd.Series([text for text in normalize_strings(column) if text], dtype=object)
        mean_word_count = strings.head(WORD_COUNT_SAMPLE_SIZE).map(count_words).mean() if len(strings) else 0.0
        content_type = "free text" if is_free_text(column) else "short codes"
        rows.append((str(name), len(strings), strings.nunique(), mean_word_count, content_type))
    data = pd.DataFrame(rows, columns=["column", "nonempty", "distinct", "mean words", "type"])
    return ReportTable("String columns", data, formats={"mean words": ".1f"})


def _check_signal(rule: str, estimator: Any, features: pd.DataFrame, target: np.ndarray) -> Finding:
    """Test whether the estimator has a lower squared error on held-out rows than the mean predictor."""
    if features.columns.empty:
        return Finding(rule, False, "there are no such columns")
    outcomes, predictions = predict_held_out_rows(estimator, features, target)
    deviations = outcomes - outcomes.mean(axis=0)
    baseline_errors = np.square(deviations).sum(axis=1)
    model_errors = np.square(outcomes - predictions).sum(axis=1)
    improvements = baseline_errors - model_errors
    p_value = float(np.nan_to_num(ttest_1samp(improvements, 0, alternative="greater").pvalue, nan=1))
    r_squared = improvements.sum() / (baseline_errors.sum() or 1)
    evidence = f"reduces the mean predictor's held-out squared error by {r_squared:.1%}, p = {p_value:.2g}"
    return Finding(rule, p_value < SIGNIFICANCE_LEVEL, evidence)
