"""`TabJEPAImputer`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tabjepa import InputError, TabJEPAImputer

ROW_COUNT = 150
NUMERIC_COLUMNS = ["size", "count"]


def make_correlated_table():
    """Return a table with a column of each type, all of which are functions of `size`."""
    size = np.random.default_rng(0).uniform(0, 100, ROW_COUNT)
    return pd.DataFrame(
        {
            "size": size,
            "count": pd.array((3 * size).round(), dtype="Int64"),
            "kind": pd.Categorical(np.where(size > 50, "large", "small")),
            "word": np.where(size > 30, "yes", "no"),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(size.round(), unit="D"),
        }
    )


COMPLETE = make_correlated_table()
IS_MISSING = pd.DataFrame(np.arange(ROW_COUNT)[:, None] % 10 == np.arange(5), columns=COMPLETE.columns)
INCOMPLETE = COMPLETE.mask(IS_MISSING)


def test_missing_cells_get_their_column_type_and_other_cells_are_unchanged():
    imputed = TabJEPAImputer().fit_transform(INCOMPLETE)

    pd.testing.assert_frame_equal(imputed.mask(IS_MISSING), INCOMPLETE)
    assert (imputed[NUMERIC_COLUMNS] - COMPLETE[NUMERIC_COLUMNS]).abs().max().max() < 8
    assert (imputed["day"] - COMPLETE["day"]).abs().max() < pd.Timedelta(days=4)
    assert (imputed[["kind", "word"]] != COMPLETE[["kind", "word"]]).sum().sum() <= 1


@pytest.mark.parametrize("method", ["target", "cells"])
def test_shipped_checkpoint_beats_mean_imputation(method):
    complete = COMPLETE[NUMERIC_COLUMNS].to_numpy(float)
    incomplete = INCOMPLETE[NUMERIC_COLUMNS].to_numpy(float, na_value=np.nan)
    mean_imputed = np.where(np.isnan(incomplete), np.nanmean(incomplete, axis=0), incomplete)

    imputed = TabJEPAImputer(method=method).fit_transform(incomplete)

    assert np.square(imputed - complete).sum() < 0.8 * np.square(mean_imputed - complete).sum()


def test_polars_table_is_returned_with_zeros_in_empty_column():
    table = pl.DataFrame({"a": [1.0, None, 1.0], "b": [None] * 3, "c": ["x", "x", None]})
    imputed = TabJEPAImputer().fit_transform(table)
    assert imputed.to_dict(as_series=False) == {"a": [1, 1, 1], "b": [0, 0, 0], "c": ["x", "x", "x"]}


def test_polars_dtypes_are_preserved():
    table = pl.from_pandas(INCOMPLETE[["count", "day"]]).cast({"day": pl.Date})
    imputed = TabJEPAImputer().fit_transform(table)
    assert imputed.schema == table.schema
    assert imputed.null_count().row(0) == (0, 0)


def test_latent_rounds_interact_within_row_and_never_across_rows(finished_study):
    complete = COMPLETE[NUMERIC_COLUMNS].astype(float).assign(twice=2 * COMPLETE["size"]).to_numpy()
    queries = complete[:6].copy()
    queries[:, 0] = np.nan
    queries[::2, 1] = np.nan
    checkpoint = finished_study / "jepa/seed-0/final"
    one_round = TabJEPAImputer(checkpoint, method="latent", rounds=1).fit(complete)
    two_rounds = TabJEPAImputer(checkpoint, method="latent", rounds=2).fit(complete)

    imputed = two_rounds.transform(queries)

    np.testing.assert_allclose([two_rounds.transform(row[None])[0] for row in queries], imputed, rtol=1e-4)
    assert (imputed[::2, 1] != one_round.transform(queries)[::2, 1]).all()
    mean_imputation_error = np.abs(complete[:, 0].mean() - complete[:6, 0]).mean()
    assert np.abs(imputed[:, 0] - complete[:6, 0]).mean() < mean_imputation_error


def test_latent_method_rejects_checkpoint_without_predictor():
    with pytest.raises(InputError, match="no predictor"):
        TabJEPAImputer(method="latent").fit(COMPLETE)


def test_rare_level_between_two_likely_levels_is_not_imputed():
    table = pd.DataFrame({"noise": np.random.default_rng(0).random(62), "kind": ["a", "z", None] * 20 + ["m"] * 2})
    assert "m" not in set(TabJEPAImputer(method="cells").fit_transform(table)["kind"][:60])


def test_similar_rows_have_similar_embeddings():
    table = COMPLETE.sort_values("size")
    embeddings = TabJEPAImputer().fit(table).embed(table)
    adjacent_distance = np.linalg.norm(embeddings[1:] - embeddings[:-1], axis=1).mean()
    remote_distance = np.linalg.norm(embeddings[75:] - embeddings[:75], axis=1).mean()
    assert adjacent_distance < remote_distance / 2
