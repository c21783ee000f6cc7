"""GPU detection against a mocked CUDA runtime, and its use in planning, `--local` and the estimators."""

from unittest import mock

import pytest
import torch

from tabjepa import InputError, TabJEPAClassifier
from tabjepa.devices import detect_gpus, is_capability_supported, select_device
from tabjepa.runner.allocation import allocate_resources, get_local_node
from tabjepa.runner.local_backend import select_run_device
from tabjepa.study.loading import load_study
from tests.support.helpers import SMOKE_STUDY

OLD_DRIVER = "The NVIDIA driver on your system is too old"
PASCAL = (6, 1)
HOPPER = (9, 0)


@pytest.fixture
def mock_cuda(monkeypatch):
    """Return a function that makes torch report GPUs of the given compute capabilities."""

    def install_gpus(*capabilities, has_old_driver=False):
        replacements = {
            "is_available": lambda: not has_old_driver,
            "init": mock.Mock(side_effect=RuntimeError(OLD_DRIVER) if has_old_driver else None),
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: ["sm_80", "sm_90"],
            "get_device_capability": lambda index: capabilities[index],
            "get_device_name": lambda index: "Mock",
            "current_device": lambda: 0,
            "set_device": mock.Mock(),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        detect_gpus.cache_clear()

    yield install_gpus
    detect_gpus.cache_clear()


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((8, 9), ["sm_80", "sm_90"], True),
        ((7, 0), ["sm_75", "compute_90"], False),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100a", "compute_100a"], False),
        ((10, 3), ["sm_100f"], True),
        ((9, 0), ["sm_90a"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_capability_is_matched_against_build(capability, architectures, expected):
    assert is_capability_supported(capability, architectures) == expected


@pytest.mark.parametrize(
    ("capability", "has_old_driver", "cause"), [(HOPPER, True, OLD_DRIVER), (PASCAL, False, "compute capability 6.1")]
)
def test_unusable_gpu_is_skipped_by_auto_and_rejected_by_cuda(mock_cuda, caplog, capability, has_old_driver, cause):
    mock_cuda(capability, has_old_driver=has_old_driver)
    study = load_study(SMOKE_STUDY, ["compute.device=auto"])
    assert not any(allocate_resources(study, [get_local_node(study)]).on_gpu.values())
    assert select_run_device(study.runs[0]).type == "cpu"
    assert caplog.text.count(cause) == 1
    study = load_study(SMOKE_STUDY, ["compute.device=cuda"])
    with pytest.raises(InputError, match=f"compute.device is cuda in the arm ds, .*{cause}"):
        get_local_node(study)
    with pytest.raises(InputError, match=f"compute.device is cuda in the arm ds, .*{cause}"):
        select_run_device(study.runs[0])
    with pytest.raises(InputError, match=cause):
        TabJEPAClassifier(device="cuda").fit([[0], [1]], [0, 1])


def test_first_usable_gpu_becomes_current(mock_cuda):
    mock_cuda(PASCAL, HOPPER)
    assert select_device("auto") == torch.device("cuda", 1)
    torch.cuda.set_device.assert_called_once_with(1)
