"""Saving and loading checkpoints."""

import json

import pytest
import torch

from tabjepa.errors import InputError
from tabjepa.model.checkpoint import load_checkpoint, save_checkpoint
from tabjepa.model.interface import initialize_network
from tabjepa.model.settings import ModelSettings
from tabjepa.storage import Location
from tests.support.helpers import JEPA_SETTINGS, make_micro_batches, make_network, make_tiny_recipe


@pytest.fixture
def saved_network(tmp_path):
    network = make_network(make_tiny_recipe(JEPA_SETTINGS), seed=5)
    save_checkpoint(Location.from_address(tmp_path), network.settings, network.state_dict(), {})
    return network


def test_loaded_checkpoint_gives_identical_logits(saved_network, tmp_path):
    (batch,) = make_micro_batches(make_tiny_recipe(JEPA_SETTINGS))
    assert torch.equal(load_checkpoint(tmp_path)(batch.cells, batch.read), saved_network(batch.cells, batch.read))


@pytest.mark.usefixtures("saved_network")
@pytest.mark.parametrize(
    ("file_name", "modify_content", "message"),
    [
        ("model.safetensors", lambda data: data[:-1] + b"x", "checksum"),
        ("config.json", lambda data: data[:20], "is corrupt"),
        ("config.json", lambda data: b"[]", "is corrupt"),
        ("config.json", lambda data: data.replace(b'"width": 16', b'"width": 32'), "does not describe"),
        ("config.json", lambda data: json.dumps(json.loads(data) | {"format_version": 99}).encode(), "upgrade"),
    ],
)
def test_corrupt_or_newer_checkpoint_is_rejected(tmp_path, file_name, modify_content, message):
    file = tmp_path / file_name
    file.write_bytes(modify_content(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_checkpoint(tmp_path)


def test_checkpoint_with_ignored_keys_loads(tmp_path):
    settings = ModelSettings(name="replica", class_labels="value", width=8, heads=1, layers=1)
    settings = settings.model_copy(update={"group": 4})
    save_checkpoint(Location.from_address(tmp_path), settings, initialize_network(settings, 0).state_dict(), {})
    assert load_checkpoint(tmp_path).settings == settings
