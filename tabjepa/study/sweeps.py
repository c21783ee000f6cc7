"""The stored results of robustness sweeps, and the models to sweep.

A sweep directory holds `settings.json`, and for each model `NAME/SEED.csv` with the digest of its weights in
`NAME/SEED.sha256`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.evaluation.scores import load_scores
from tabjepa.evaluation.scoring_settings import Baseline
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.integrity import find_truncated_scores_files, raises_input_error
from tabjepa.study.submission import register_stored_code

SWEEP_SETTINGS_FILE_NAME = "settings.json"
MAX_MODEL_NAME_LENGTH = 200
LEVEL_COLUMNS = ["model", "seed", "task", "sweep", "level"]
DATASET_COLUMNS = ["benchmark", "dataset", "task"]


@dataclass(frozen=True)
class SweptModel:
    """A model to sweep.

    Attributes:
        name: The name of its subdirectory, and of its curves.
        seed: The seed of its run, or 0 for any other model.
        model: The address of a checkpoint, or a baseline.
    """

    name: str
    seed: int
    model: str | Baseline

    def get_scores_file(self, sweep_directory: Location) -> Location:
        """Return the file of this model's scores in `sweep_directory`."""
        return sweep_directory / self.name / f"{self.seed}.csv"


def list_study_models(directory: StudyDirectory, trust_code: bool = False) -> list[SweptModel]:
    """Return the final checkpoints and the baselines of a study.

    Raises:
        InputError: No run has finished, or a baseline has custom code and `trust_code` is False.
    """
    manifest = directory.read_manifest()
    models = []
    for run in manifest.runs:
        run_directory = directory.get_run_directory(run)
        if run_directory.result_file.exists() and run_directory.final_checkpoint.exists():
            models.append(SweptModel(run.arm, run.seed, str(run_directory.final_checkpoint)))
    if not models:
        raise InputError(f"{directory.root} has no finished run to sweep")

    for baseline in manifest.scoring.baselines:
        if isinstance(baseline, Baseline) and baseline.is_custom and baseline.sha256 is not None:
            if not trust_code:
                raise InputError(
                    f"the baseline {baseline} runs code from {directory.code_directory}. "
                    "If you trust it, pass --trust-code"
                )
            register_stored_code(baseline, directory.code_directory)
        models.append(SweptModel(f"{baseline} (baseline)", 0, directory.get_baseline_model(baseline)))
    return models


def list_named_models(addresses: Sequence[str]) -> list[SweptModel]:
    """Return a model for each distinct address of a checkpoint or baseline, named after that address."""
    models: dict[str, SweptModel] = {}
    for address in addresses:
        name = re.sub(r"[^\w:,]+", "-", address).strip("-")[-MAX_MODEL_NAME_LENGTH:] or "model"
        existing = models.setdefault(name, SweptModel(name, 0, address))
        if existing.model != address:
            raise InputError(f"{address} and {existing.model} would both be named {name}. Rename one")
    return list(models.values())


def get_weights_digest_file(scores_file: Location) -> Location:
    """Return the file that identifies the weights which `scores_file` was computed with. It is written last."""
    return scores_file.parent / f"{scores_file.name.removesuffix('.csv')}.sha256"


def find_corrupt_sweeps(sweep_directory: Location) -> set[Location]:
    """Return the truncated scores files, or all of them if the settings that make them comparable are lost."""
    scores_files = _list_scores_files(sweep_directory)
    settings_file = sweep_directory / SWEEP_SETTINGS_FILE_NAME
    if not settings_file.exists():
        return scores_files
    if raises_input_error(settings_file.read_json):
        return scores_files | {settings_file}
    return find_truncated_scores_files(scores_files)


def load_sweeps(sweep_directory: Location) -> pd.DataFrame:
    """Return the mean `score` by model, seed, task, sweep and level, over the datasets that have all their scores.

    Unless the result is empty, `attrs["left_out"]` lists the other datasets, and `attrs["settings"]` holds the scoring
    settings.
    """
    scores_files = sorted(_list_scores_files(sweep_directory) - find_corrupt_sweeps(sweep_directory), key=str)
    if not scores_files:
        return pd.DataFrame(columns=[*LEVEL_COLUMNS, "score"])
    frames = [
        load_scores(file).assign(model=file.parent.name, seed=int(file.name.removesuffix(".csv")))
        for file in scores_files
    ]
    rows = pd.concat(frames, ignore_index=True)
    # A model that supports only one task is not missing the scores of the other.
    rows = rows[rows.groupby(["model", "task"])["score"].transform("count") > 0]
    is_incomplete = rows.assign(is_missing=rows["score"].isna()).groupby(DATASET_COLUMNS)["is_missing"].transform("any")
    incomplete_rows = rows[is_incomplete]
    means = rows[~is_incomplete].groupby(LEVEL_COLUMNS)["score"].mean().reset_index()
    means.attrs["left_out"] = sorted(set(incomplete_rows["benchmark"] + "/" + incomplete_rows["dataset"]))
    means.attrs["settings"] = (sweep_directory / SWEEP_SETTINGS_FILE_NAME).read_json()
    return means


def _list_scores_files(sweep_directory: Location) -> set[Location]:
    if sweep_directory.is_file():
        return set()
    files = {file.location for file in sweep_directory.list_files()}
    return {file for file in files if re.fullmatch(r"\d+\.csv", file.name) and get_weights_digest_file(file) in files}
