"""Checkpoints as MLflow pyfunc models, and the download of a checkpoint from an MLflow URI."""

import atexit
import shutil
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.artifacts
import mlflow.pyfunc
import pandas as pd
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from tabjepa.errors import InputError
from tabjepa.model.checkpoint_config import copy_checkpoint
from tabjepa.storage import Location
from tabjepa.tracking.client import Experiment, configure_client

PREDICTION_PARAMETERS = [
    ParamSpec("target", "string", ""),
    ParamSpec("task", "string", "auto"),
    ParamSpec("coverage", "double", 0.8),
    ParamSpec("trust_code", "boolean", False),
]
REQUIRED_PACKAGES = ("torch", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "scikit-learn", "scipy")


class CheckpointModel:
    """The pyfunc implementation of a logged checkpoint."""

    def __init__(self, checkpoint: str) -> None:
        """Wrap the checkpoint in the local directory `checkpoint`."""
        self.checkpoint = checkpoint

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Predict the missing values of the target column from the rows that have one.

        Args:
            model_input: One table of labeled and unlabeled rows.
            params: `target` (default: the last column), and `task`, `coverage` and `trust_code` as in
                `tabjepa predict`.

        Returns:
            One row for each unlabeled row: the prediction, with class probabilities or an interval.
        """
        from tabjepa.estimators.prediction import predict_table
        from tabjepa.tables.column_names import find_columns
        from tabjepa.tables.validation import validate_table

        table = validate_table(model_input)
        options = dict(params or {})
        requested_target = options.pop("target", "") or table.columns[-1]
        (target,) = find_columns([requested_target], list(table), "the table")
        is_labeled = table[target].notna()
        if is_labeled.all():
            raise InputError(f"Every row has a value of {target!r}. Leave it empty in the rows to predict.")
        return predict_table(table[is_labeled], table[~is_labeled], target, checkpoint=self.checkpoint, **options)


def _load_pyfunc(checkpoint: str) -> CheckpointModel:
    """Load a logged model. MLflow calls this function by name, so the model contains no pickle."""
    return CheckpointModel(checkpoint)


def log_model(experiment: Experiment, run_id: str, checkpoint: Location, step: int) -> str:
    """Log `checkpoint` as the model that the run produced at `step`, and return the model's URI."""
    # The model accepts any table, so no input example is representative.
    warnings.filterwarnings("ignore", ".*An input example was not provided")
    client = experiment.client
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint_path = f"{temporary_directory}/checkpoint"
        model_path = f"{temporary_directory}/model"
        copy_checkpoint(checkpoint, Location.from_address(checkpoint_path))
        mlflow.pyfunc.save_model(
            model_path,
            loader_module=__name__,
            data_path=checkpoint_path,
            signature=ModelSignature(params=ParamSchema(PREDICTION_PARAMETERS)),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in REQUIRED_PACKAGES],
        )
        model = client.create_logged_model(experiment.id, name="model", source_run_id=run_id)
        client.log_model_artifacts(model.model_id, model_path)
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
    return str(model.model_uri)


def download_checkpoint(uri: str) -> Path:
    """Download a checkpoint to a temporary directory that lasts until the process exits.

    Args:
        uri: A logged or registered model, or a run's artifact such as `runs:/ID/best`.

    Raises:
        InputError: No tracking URI is set, or the download failed.
    """
    configure_client()
    # Without a tracking URI, MLflow would create an empty store in the working directory.
    if not mlflow.is_tracking_uri_set():
        raise InputError(f"{uri} is an MLflow URI, but no tracking URI is set. Set MLFLOW_TRACKING_URI.")
    temporary_directory = tempfile.mkdtemp(prefix="tabjepa-")
    atexit.register(shutil.rmtree, temporary_directory, ignore_errors=True)
    try:
        directory = Path(mlflow.artifacts.download_artifacts(uri, dst_path=temporary_directory))
    except (MlflowException, OSError) as error:
        raise InputError(f"Cannot download {uri} from MLflow: {error}") from None
    is_model = (directory / "MLmodel").exists()
    return directory / "data/checkpoint" if is_model else directory
