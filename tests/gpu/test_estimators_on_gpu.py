"""Estimators on CUDA: their predictions against the CPU's, and their pickles."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch

from tabjepa.devices import detect_gpus
from tests.estimators.cases import (
    CASES,
    collect_pickled_device_types,
    compute_outputs,
    fit_case,
    get_network_device,
    save_predictor_checkpoint,
)

pytestmark = pytest.mark.gpu
# The shipped network predicts in fp64. On a long table it uses fp32, as a plain transformer always does.
TOLERANCES = dict.fromkeys(CASES, 1e-4) | {"long_table": 2e-2, "imputer_latent": 1e-2}
PREDICT_WITHOUT_GPU = """
import pickle, sys
from pathlib import Path
import torch
from tests.estimators.cases import compute_outputs

assert not torch.cuda.is_available()
torch.set_num_threads(1)
path = Path(sys.argv[1])
fitted = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps({name: compute_outputs(*case) for name, case in fitted.items()}))
"""


@pytest.fixture(scope="module")
def predictor_checkpoint(tmp_path_factory):
    return save_predictor_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def fit_on_gpu(predictor_checkpoint):
    """Return a function that gives a case's estimator on CUDA and its test rows. Each case is fitted once."""
    fitted = {}

    def fit_once(name):
        if name not in fitted:
            fitted[name] = fit_case(name, "cuda", predictor_checkpoint)
        return fitted[name]

    return fit_once


def test_gpu_is_detected():
    assert torch.cuda.current_device() in detect_gpus().usable_indices


@pytest.mark.parametrize("name", CASES)
def test_gpu_outputs_match_cpu(name, fit_on_gpu, predictor_checkpoint):
    estimator, rows = fit_on_gpu(name)
    assert get_network_device(estimator).type == "cuda"
    expected = compute_outputs(*fit_case(name, "cpu", predictor_checkpoint))
    np.testing.assert_allclose(compute_outputs(estimator, rows), expected, atol=TOLERANCES[name])


@pytest.mark.parametrize("name", CASES)
def test_copies_return_to_gpu_and_original_stays(name, fit_on_gpu, tmp_path):
    estimator, rows = fit_on_gpu(name)
    expected = compute_outputs(estimator, rows)
    assert collect_pickled_device_types(estimator) == {"cpu"}
    joblib.dump(estimator, tmp_path / "model.joblib")
    for model in (joblib.load(tmp_path / "model.joblib"), copy.deepcopy(estimator), estimator):
        assert get_network_device(model).type == "cuda"
        np.testing.assert_allclose(compute_outputs(model, rows), expected, atol=1e-4)


def test_pickle_predicts_in_process_without_gpu(fit_on_gpu, tmp_path):
    fitted = {name: fit_on_gpu(name) for name in CASES}
    expected = {name: compute_outputs(*case) for name, case in fitted.items()}
    path = tmp_path / "estimators.pickle"
    path.write_bytes(pickle.dumps(fitted))
    process = subprocess.run(
        [sys.executable, "-c", PREDICT_WITHOUT_GPU, path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    outputs = pickle.loads(path.read_bytes())
    for name in CASES:
        np.testing.assert_allclose(outputs[name], expected[name], atol=TOLERANCES[name], err_msg=name)
