"""The pickles of estimators, also on an emulated GPU. `tests/gpu` repeats the device checks on CUDA."""

import copy
import pickle

import joblib
import numpy as np
import pytest
import torch

from tabjepa import InputError, TabJEPARegressor, devices
from tabjepa.components import loading
from tabjepa.estimators import serialization
from tabjepa.inference import in_context, views
from tabjepa.model.checkpoint import save_checkpoint
from tabjepa.model.interface import initialize_network
from tabjepa.model.settings import ModelSettings
from tabjepa.storage import Location
from tests.estimators.cases import (
    CASES,
    collect_pickled_device_types,
    compute_outputs,
    fit_case,
    get_network_device,
    list_pickled_objects,
    save_predictor_checkpoint,
)
from tests.support.emulated_gpu import EMULATED_GPU, FactoryDispatchMode, LiteralFunctionMode


@pytest.fixture(scope="module")
def predictor_checkpoint(tmp_path_factory):
    return save_predictor_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def remove_gpu(monkeypatch):
    """Provide an emulated GPU until the test calls the returned function."""
    monkeypatch.setattr(devices, "detect_gpus", lambda: devices.GpuInventory(skip_reasons=("no driver",)))
    # Assigning to `parameter.data`, as `Module.float()` does by default, would keep an EmulatedTensor's old values.
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    with pytest.MonkeyPatch.context() as patch, FactoryDispatchMode(), LiteralFunctionMode():
        patch.setattr(in_context, "select_device", lambda name: torch.device(name) if name == "cpu" else EMULATED_GPU)
        yield patch.undo


@pytest.mark.parametrize("name", CASES)
def test_pickle_holds_cpu_tensors_and_loads_with_and_without_gpu(name, predictor_checkpoint, remove_gpu):
    estimator, rows = fit_case(name, "auto", predictor_checkpoint)
    expected = compute_outputs(estimator, rows)
    network = estimator.network_
    assert collect_pickled_device_types(estimator) == {"cpu"}
    pickled = pickle.dumps(estimator)
    assert estimator.network_ is network
    for model in (estimator, pickle.loads(pickled)):
        assert get_network_device(model) == EMULATED_GPU
        np.testing.assert_allclose(compute_outputs(model, rows), expected, atol=1e-4)
    remove_gpu()
    loaded = pickle.loads(pickled)
    assert get_network_device(loaded).type == "cpu"
    np.testing.assert_allclose(compute_outputs(loaded, rows), expected, atol=1e-3)


def test_deepcopy_and_joblib_keep_one_network_on_gpu(remove_gpu, tmp_path):
    estimator, rows = fit_case("classifier", "auto", None)
    joblib.dump(estimator, tmp_path / "model.joblib")
    for duplicate in (copy.deepcopy(estimator), joblib.load(tmp_path / "model.joblib", mmap_mode="r")):
        assert get_network_device(duplicate) == EMULATED_GPU
        assert duplicate.network_ is duplicate.ensemble_.network
        assert duplicate.network_ is not estimator.network_
        np.testing.assert_allclose(duplicate.predict_proba(rows), estimator.predict_proba(rows))


def test_device_cpu_stays_on_cpu_when_loaded_with_gpu(remove_gpu):
    estimator, _ = fit_case("imputer_cells", "cpu", None)
    assert get_network_device(pickle.loads(pickle.dumps(estimator))).type == "cpu"


def test_device_cuda_without_gpu_loads_with_warning_and_cannot_fit(remove_gpu, caplog):
    estimator, rows = fit_case("imputer_cells", "cuda", None)
    pickled = pickle.dumps(estimator)
    remove_gpu()
    loaded = pickle.loads(pickled)
    assert "Loading TabJEPAImputer on the CPU: device is cuda, but there is no usable GPU: no driver" in caplog.text
    np.testing.assert_allclose(loaded.transform(rows), estimator.transform(rows), atol=1e-6)
    with pytest.raises(InputError, match="no usable GPU: no driver"):
        loaded.fit(rows)


@pytest.mark.parametrize("name", ["classifier", "imputer_latent"])
def test_pickle_holds_settings_and_weights_instead_of_modules(name, predictor_checkpoint):
    estimator, _ = fit_case(name, "cpu", predictor_checkpoint)

    state = estimator.__getstate__()

    assert state["header"].format_version == serialization.FORMAT_VERSION
    assert state["network_settings"]["width"] == estimator.network_.settings.width
    torch.testing.assert_close(state["network_weights"], dict(estimator.network_.state_dict()))
    assert not [value for value in list_pickled_objects(estimator) if isinstance(value, torch.nn.Module)]


@pytest.mark.parametrize("is_fitted", [False, True])
def test_newer_format_is_rejected_before_its_classes_are_looked_up(monkeypatch, is_fitted):
    estimator = TabJEPARegressor().fit([[0], [1]], [0, 1]) if is_fitted else TabJEPARegressor()
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        pickled = pickle.dumps(estimator)
    monkeypatch.delattr(views, "EnsembleBudget")

    with pytest.raises(InputError, match=r"pickled in format 99, .* upgrade tabjepa"):
        pickle.loads(pickled)


def test_pickle_loads_after_package_of_its_network_is_upgraded(monkeypatch, tmp_path):
    digest = "0" * 64
    monkeypatch.setattr(loading, "compute_package_digest", lambda package: digest)
    name = "tabjepa.model.transformer.network:Transformer"
    settings = ModelSettings(name=name, sha256=digest, width=16, layers=1, heads=2, code_width=8)
    save_checkpoint(Location.from_address(tmp_path), settings, initialize_network(settings, 0).state_dict(), {})
    estimator = TabJEPARegressor(tmp_path, trust_code=True).fit([[0], [1], [2]], [0, 1, 2])
    pickled = pickle.dumps(estimator)

    monkeypatch.setattr(loading, "compute_package_digest", lambda package: "1" * 64)

    np.testing.assert_array_equal(pickle.loads(pickled).predict([[1]]), estimator.predict([[1]]))
