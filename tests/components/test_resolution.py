"""Validation reads no file, resolution does, and custom code reaches another process only explicitly."""

import pickle
import subprocess
import sys

import pytest

from tabjepa.components.loading import load_component
from tabjepa.components.spec import collect_resources, resolve_components
from tabjepa.errors import ComponentError
from tabjepa.prior.settings import PriorSettings

LOAD_IN_NEW_PROCESS_SCRIPT = """
import pickle
import sys

import tabjepa

meta_path = list(sys.meta_path)
from tabjepa.components.loading import load_component

prior, resources = pickle.load(sys.stdin.buffer)
assert prior.source_code is None
assert not [finder for finder in sys.meta_path if finder not in meta_path and "tabjepa" in type(finder).__module__]
resources.register_in_process()
print(load_component(prior)())
"""


def write_prior(directory, return_value):
    (directory / "custom.py").write_text(f"def sample_table():\n    return {return_value!r}\n")
    return PriorSettings(name=f"{directory}/custom.py:sample_table")


def test_missing_file_is_reported_by_resolution_with_its_key(tmp_path):
    prior = PriorSettings(mix=[f"{tmp_path}/absent.py:sample_table"])
    with pytest.raises(ComponentError, match=r"^prior\.mix\.0: there is no file .*absent\.py"):
        resolve_components({"prior": prior})


def test_unresolved_file_is_not_loaded(tmp_path):
    with pytest.raises(ComponentError, match="resolve_components"):
        load_component(write_prior(tmp_path, "first"))


def test_resolved_spec_keeps_its_version_after_an_edit(tmp_path):
    first = resolve_components(write_prior(tmp_path, "first"))
    second = resolve_components(write_prior(tmp_path, "second"))
    assert first.name == second.name == "custom.py:sample_table"
    assert resolve_components(first) == first
    assert load_component(first)() == "first"
    assert load_component(second)() == "second"


def test_new_process_gets_code_from_resources_and_not_from_unpickling(tmp_path):
    prior = resolve_components(write_prior(tmp_path, "sent"))
    (tmp_path / "custom.py").unlink()
    payload = pickle.dumps((prior, collect_resources(prior)))
    process = subprocess.run([sys.executable, "-c", LOAD_IN_NEW_PROCESS_SCRIPT], input=payload, capture_output=True)
    assert process.stdout.strip() == b"sent", process.stderr.decode()
