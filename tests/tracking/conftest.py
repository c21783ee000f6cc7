import pytest

from tabjepa.tracking.store import TrackingStore


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One SQLite store for all tests, since creating its schema takes seconds. Each test names its own experiment."""
    directory = tmp_path_factory.mktemp("mlflow")
    return TrackingStore(f"sqlite:///{directory}/mlflow.db", (directory / "artifacts").as_uri())


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path_factory, monkeypatch):
    """Keep MLflow's default artifact root, which is relative, out of the repository."""
    monkeypatch.chdir(tmp_path_factory.mktemp("working-directory"))
