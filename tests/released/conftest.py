import functools
import shutil

import pytest

from tests.released.support import extract_stored_data


@pytest.fixture(scope="session")
def get_stored_directory(tmp_path_factory):
    """A function from a commit to the data that it stored, extracted once. Read only."""
    return functools.cache(lambda commit: extract_stored_data(commit, tmp_path_factory.mktemp(commit)))


@pytest.fixture
def enter_stored_copy(get_stored_directory, tmp_path, monkeypatch):
    """A function that makes a copy of a commit's stored data the working directory."""

    def enter_directory(commit):
        ignore = shutil.ignore_patterns("pickles")
        monkeypatch.chdir(shutil.copytree(get_stored_directory(commit), tmp_path / commit, ignore=ignore))

    return enter_directory
