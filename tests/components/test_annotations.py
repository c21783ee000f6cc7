"""Custom components whose annotations use names that are imported only under TYPE_CHECKING."""

import sys

import pytest

from tests.support.helpers import run_local_study, write_study_file

COMPONENTS = """
from typing import TYPE_CHECKING

from sklearn.linear_model import Ridge
from torch import nn

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator
    from torch import Tensor

    from tabjepa.model.settings import ModelSettings


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.linear = nn.Linear(settings.width, settings.width)

    def forward(self, x: Tensor, is_key: Tensor | None, context) -> Tensor:
        return x + self.linear(x)


def make_baseline(task: str) -> BaseEstimator | None:
    return Ridge() if task == "regression" else None
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_study_runs_components_with_unresolvable_annotations(tmp_path):
    (tmp_path / "components.py").write_text(COMPONENTS)
    arms = {"custom": {"model": {"block": "components.py:Block"}}}
    result = run_local_study(write_study_file(tmp_path, arms, scoring={"baselines": ["components.py:make_baseline"]}))
    assert result.exit_code == 0, result.stderr
    assert "make_baseline" in result.stdout
