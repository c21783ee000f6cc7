"""The keys that each network family accepts."""

import pytest

from tabjepa.errors import InputError
from tabjepa.model.settings import ALLOW_IGNORED_KEYS, ModelSettings
from tabjepa.training.recipe import Recipe

REPLICA_SETTINGS = {"name": "replica", "class_labels": "value"}
IGNORED_KEY_CASES = [
    (REPLICA_SETTINGS | {"group": 4}, "model.group"),
    (REPLICA_SETTINGS | {"row_summary": False}, "model.row_summary"),
    (REPLICA_SETTINGS | {"similarity_init": False}, "model.similarity_init"),
    (REPLICA_SETTINGS | {"block": "tabjepa.model.transformer.blocks:Block"}, "model.block"),
    (REPLICA_SETTINGS | {"blend": False}, "model.blend"),
    ({"blend": False}, "model.blend"),
]


@pytest.mark.parametrize(("values", "key"), IGNORED_KEY_CASES)
def test_ignored_key_is_rejected(values, key):
    with pytest.raises(ValueError, match=f"ignores {key};"):
        ModelSettings.model_validate(values)


@pytest.mark.parametrize(("values", "key"), IGNORED_KEY_CASES)
def test_stored_settings_keep_ignored_key(values, key):
    recipe = Recipe.model_validate({"model": values}, context=ALLOW_IGNORED_KEYS)
    assert key.removeprefix("model.") in recipe.model.model_dump(exclude_defaults=True)
    assert Recipe(model=recipe.model) == recipe
    with pytest.raises(InputError, match=f"ignores {key};"):
        recipe.model.validate_family_keys()


@pytest.mark.parametrize(
    "values",
    [
        REPLICA_SETTINGS | {"group": 1, "kernels": [], "block": "standard", "code_width": 4},
        {"kernels": ["gaussian"], "blend": False},
        {"name": "tabjepa.model.transformer.network:Transformer", "group": 4, "blend": False},
    ],
    ids=["defaults and shared keys", "blend with kernels", "custom network"],
)
def test_other_keys_are_accepted(values):
    ModelSettings.model_validate(values).validate_family_keys()
