"""Small estimators and tables that cover each inference path, for tests that compare devices."""

import io
import pickle
from dataclasses import dataclass, field

import numpy as np
import torch

from tabjepa import TabJEPAClassifier, TabJEPAImputer, TabJEPARegressor
from tabjepa.model.checkpoint import save_checkpoint
from tabjepa.model.interface import initialize_network
from tabjepa.model.settings import ModelSettings
from tabjepa.storage import Location

TEST_ROW_COUNT = 12


@dataclass(frozen=True)
class EstimatorCase:
    estimator_class: type
    parameters: dict = field(default_factory=dict)
    row_count: int = 60


CASES = {
    "classifier": EstimatorCase(TabJEPAClassifier),
    "regressor": EstimatorCase(TabJEPARegressor, row_count=80),
    "long_table": EstimatorCase(TabJEPAClassifier, {"max_rows": 64, "n_estimators": 1}, row_count=160),
    "imputer_target": EstimatorCase(TabJEPAImputer, {"method": "target"}),
    "imputer_cells": EstimatorCase(TabJEPAImputer, {"method": "cells"}),
    "imputer_latent": EstimatorCase(TabJEPAImputer, {"method": "latent", "rounds": 2}),
}


def save_predictor_checkpoint(directory):
    """Write an untrained transformer with a predictor to `directory`, since no shipped checkpoint has one."""
    settings = ModelSettings(width=32, layers=2, heads=2, code_width=8, predictor_layers=2)
    save_checkpoint(
        Location.from_address(directory), settings, initialize_network(settings, seed=0).state_dict(), training={}
    )
    return directory


def fit_case(name, device, predictor_checkpoint):
    """Return the estimator of CASES[`name`] fitted on `device`, and test rows that have missing values."""
    case = CASES[name]
    rng = np.random.default_rng(0)
    signal = rng.standard_normal(case.row_count + TEST_ROW_COUNT)
    features = signal[:, None] + 0.5 * rng.standard_normal((len(signal), 3))
    features[::4, 0] = np.nan
    features[::6, 1] = np.nan
    target = np.digitize(signal, [-0.5, 0.5]) if case.estimator_class is TabJEPAClassifier else signal
    checkpoint = predictor_checkpoint if case.parameters.get("method") == "latent" else None
    estimator = case.estimator_class(checkpoint, device=device, **case.parameters)
    return estimator.fit(features[TEST_ROW_COUNT:], target[TEST_ROW_COUNT:]), features[:TEST_ROW_COUNT]


def compute_outputs(estimator, rows):
    """Return all of `estimator`'s outputs for `rows` side by side. Each has a scale of about 1."""
    if isinstance(estimator, TabJEPAClassifier):
        predictions = [estimator.predict_proba(rows)]
    elif isinstance(estimator, TabJEPARegressor):
        predictions = [estimator.predict(rows), estimator.predict_quantiles(rows)]
    else:
        predictions = [estimator.transform(rows)]
    return np.column_stack([*predictions, estimator.embed(rows)])


def get_network_device(estimator):
    return next(estimator.network_.parameters()).device


def list_pickled_objects(value):
    """Return every object that a pickle of `value` holds. Tensors are not looked into."""
    objects = []

    class RecordingPickler(pickle.Pickler):
        def persistent_id(self, item):
            objects.append(item)
            return id(item) if isinstance(item, torch.Tensor) else None

    RecordingPickler(io.BytesIO()).dump(value)
    return objects


def collect_pickled_device_types(value):
    """Return the device types of all the tensors and `torch.device` objects that a pickle of `value` holds."""
    objects = list_pickled_objects(value)
    devices = [item.device for item in objects if isinstance(item, torch.Tensor)]
    devices += [item for item in objects if isinstance(item, torch.device)]
    return {device.type for device in devices}
