"""Validation of the tables that the estimators receive."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tabjepa import InputError, TabJEPARegressor


def test_sparse_and_dense_tables_give_equal_predictions():
    levels = np.random.default_rng(0).integers(5, size=(60, 3))

    def fit_predict(is_sparse):
        pipeline = make_pipeline(OneHotEncoder(sparse_output=is_sparse), TabJEPARegressor())
        return pipeline.fit(levels, levels[:, 0]).predict(levels)

    np.testing.assert_array_equal(fit_predict(is_sparse=True), fit_predict(is_sparse=False))


def test_oversized_sparse_table_is_rejected_before_it_is_densified():
    with pytest.raises(InputError, match="the limits are"):
        TabJEPARegressor().fit(sparse.csr_array((10**6, 10**6)), np.zeros(10**6))
