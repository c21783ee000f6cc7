"""Access to the recorded fixtures, and their comparison with what the current code gives."""

import functools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

FIXTURE_DIRECTORY = Path(__file__).parent
UNCOMPRESSED_STUDY_DIRECTORY = FIXTURE_DIRECTORY / "folder"


@functools.cache
def read_expected(commit: str) -> dict[str, Any]:
    object_hook = None if commit == "02389b7" else drop_regressor_predictions
    return json.loads((FIXTURE_DIRECTORY / commit / "expected.json").read_text(), object_hook=object_hook)


def drop_regressor_predictions(observation: dict[str, Any]) -> dict[str, Any]:
    """Keep only the classifier's part of an `observe_checkpoint` result.

    Since 02389b7, fitting a regressor widens the network's range to reach an outlying target, which changes its
    predictions from the same weights. Scores files and pickles cover regression with earlier releases' weights.
    """
    if observation.keys() == {"predict", "predict_proba"}:
        return {"predict_proba": observation["predict_proba"]}
    return observation


def extract_stored_data(commit: str, output_directory: Path) -> Path:
    with tarfile.open(FIXTURE_DIRECTORY / commit / "stored.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def list_differences(actual: Any, expected: Any, tolerance: float, path: str = "") -> Iterator[str]:
    """Yield a line for each value of `expected` that `actual` lacks or differs in. `actual` may have more keys.

    A float may differ by `tolerance` of its size, or by a tenth of `tolerance` if it is near 0.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from list_differences(actual[key], value, tolerance, f"{path}/{key}")
            else:
                yield f"{path}/{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, value in enumerate(expected):
            yield from list_differences(actual[index], value, tolerance, f"{path}/{index}")
    elif actual != (pytest.approx(expected, tolerance, tolerance / 10) if isinstance(expected, float) else expected):
        yield f"{path} is {actual!r}, not {expected!r}"


def assert_matches(actual: Any, expected: Any, tolerance: float) -> None:
    differences = list(list_differences(actual, expected, tolerance))
    assert not differences, "\n".join(differences)
