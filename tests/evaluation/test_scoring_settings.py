"""The validation and resolution of a study's baselines."""

import pytest
from pydantic import ValidationError

from tabjepa.components.spec import resolve_components
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.model.checkpoint_config import read_checkpoint_config


def test_built_in_and_installed_estimators_stay_plain_names():
    names = ("linear", "catboost", "sklearn.naive_bayes:GaussianNB")

    assert resolve_components(ScoringSettings(baselines=names)).baselines == names


def test_checkpoint_gets_digest_of_its_weights_when_resolved():
    settings = ScoringSettings(baselines=["default"])

    assert settings.baselines[0].sha256 is None
    assert resolve_components(settings).baselines[0].sha256 == read_checkpoint_config("default").weights_sha256


def test_equally_named_files_in_different_directories_need_labels(tmp_path):
    references = []
    for directory in (tmp_path / "first", tmp_path / "second"):
        directory.mkdir()
        (directory / "model.py").write_text(f"# {directory.name}\nfrom sklearn.linear_model import Ridge\n")
        references.append(f"{directory}/model.py:Ridge")

    with pytest.raises(ValidationError, match="two baselines would have the same name"):
        ScoringSettings(baselines=references)
