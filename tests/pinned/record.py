"""The measurements that are pinned. `python -m tests.pinned.record` overwrites the pins with new ones."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.prior.settings import LATEST_VERSIONS, PriorSettings
from tabjepa.randomness import Stream
from tabjepa.study.loading import load_study
from tests.support.helpers import train_in_directory
from tests.support.outcomes import read_history

PIN_DIRECTORY = Path(__file__).parent
STUDY_BY_ARM = {"ds": "smoke", "jepa": "smoke", "fast": "fast"}
PRIOR_VERSIONS = [f"{name}-{version}" for name, latest in LATEST_VERSIONS.items() for version in range(1, latest + 1)]
# Gradient clipping, the warm-up and the weight decay all take effect within these few steps.
SHORT_RUN_SETTINGS = {
    "precision": "fp32",
    "prior": "{version: 2, batch_size: 2, rows: [48, 64], row_multiple: 16, features: [3, 6]}",
    "optimizer": "{learning_rate: 0.01, warmup_steps: 6, weight_decay: 0.3, clip_norm: 0.5}",
    "stop": "{every: 4, max_steps: 16}",
    "validation": "{batches: 1}",
}


def measure_curves(arm):
    """Train `arm` for a few steps, and return the values of each metric at each validation."""
    overrides = [f"arms.{other_arm}=false" for other_arm in STUDY_BY_ARM if other_arm != arm]
    overrides += [f"arms.{arm}.{key}={value}" for key, value in SHORT_RUN_SETTINGS.items()]
    study = load_study(Path(STUDY_BY_ARM[arm]), overrides)
    with tempfile.TemporaryDirectory() as directory:
        train_in_directory(directory, study.arms[arm])
        history = read_history(Path(directory))
    return {metric: [round(row[metric], 6) for row in history] for metric in history[0]}


def compute_prior_digest(prior_version):
    """Hash the shapes, classes and missing cells. Values are projected, since their last bits depend on the CPU."""
    name, version = prior_version.split("-")
    settings = PriorSettings(name=name, version=int(version), batch_size=2, rows=(48, 64), features=(2, 6))
    tables = [table for step in range(1, 7) for table in make_batch(BatchKey(settings, Stream(0), step))]
    layout = [(table.values.shape, table.class_count, np.isnan(table.values).tobytes()) for table in tables]
    projections = [project_values(table.values) for table in tables]
    return {"layout": hashlib.sha256(repr(layout).encode()).hexdigest(), "values": np.round(projections, 6).tolist()}


def project_values(values):
    return np.nanmean(np.tanh(values) * np.cos(np.arange(values.size)).reshape(values.shape))


def read_pins(name):
    return json.loads((PIN_DIRECTORY / f"{name}.json").read_text())


def write_pins(name, pins):
    (PIN_DIRECTORY / f"{name}.json").write_text(json.dumps(pins, indent=1) + "\n")


if __name__ == "__main__":
    write_pins("curves", {arm: measure_curves(arm) for arm in STUDY_BY_ARM})
    write_pins("priors", {prior_version: compute_prior_digest(prior_version) for prior_version in PRIOR_VERSIONS})
