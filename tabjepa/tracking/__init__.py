"""Experiment tracking in MLflow, which no other package imports.

The study directory is the source of truth, and MLflow is synced from it. MLflow reads its telemetry settings when it is
imported, so call `tabjepa.telemetry.disable_telemetry` before importing any module here other than `store`.
"""

from pathlib import Path

from tabjepa.telemetry import disable_telemetry

MLFLOW_URI_PREFIXES = ("runs:/", "models:/", "mlflow-artifacts:/")


def resolve_mlflow_uri(uri: str) -> Path:
    """Download the checkpoint at an MLflow URI, and return its local directory. MLflow is imported on first use."""
    disable_telemetry()
    from tabjepa.tracking.pyfunc import download_checkpoint

    return download_checkpoint(uri)
