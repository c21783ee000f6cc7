"""Reading a run's result and history."""

import pytest

from tabjepa.errors import CorruptFileError
from tabjepa.storage import Location
from tabjepa.training.run_directory import RunDirectory

RESULT_WITHOUT_FLOPS = {
    "steps": 8,
    "stop_reason": "collapse",
    "stopped_by": "step_cap",
    "cause": None,
    "value_mse": 0.52,
    "constant_mse": 0.51,
    "best_step": 4,
    "best_value_mse": 0.5,
    "seconds": 0.4,
}


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(Location.from_address(tmp_path))


@pytest.mark.parametrize("later_fields", [{}, {"metric": "value_mse", "best": 0.5, "flops": 1e6}])
def test_result_is_rewritten_with_its_stored_fields(run_directory, later_fields):
    stored = RESULT_WITHOUT_FLOPS | later_fields
    run_directory.result_file.write_json(stored)
    result = run_directory.read_result()
    assert result.flops == later_fields.get("flops")
    assert result.to_dict() == stored


@pytest.mark.parametrize("content", [b'{"steps": 8', b"{}", b"8", b'["steps"]'])
def test_corrupt_result_is_named(run_directory, content):
    run_directory.result_file.write_bytes(content)
    with pytest.raises(CorruptFileError, match=r"result\.json is corrupt"):
        run_directory.read_result()


def test_history_must_reach_last_step(run_directory):
    run_directory.result_file.write_json(RESULT_WITHOUT_FLOPS)
    run_directory.write_history([{"step": 4}])
    with pytest.raises(CorruptFileError, match="does not reach step 8"):
        run_directory.read_result_and_history()
