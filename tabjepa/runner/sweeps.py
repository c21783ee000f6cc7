"""Running robustness sweeps in this process."""

import logging
from collections.abc import Sequence

from tabjepa.errors import InputError
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.scores import make_scores_frame, write_scores
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.storage import Location
from tabjepa.study.sweeps import SWEEP_SETTINGS_FILE_NAME, SweptModel, find_corrupt_sweeps, get_weights_digest_file

logger = logging.getLogger(__name__)


def run_sweeps(
    models: Sequence[SweptModel],
    datasets: Sequence[Dataset],
    settings: ScoringSettings,
    output_directory: Location,
    trust_code: bool = False,
) -> None:
    """Sweep each model over `datasets`, unless `output_directory` already has its scores for the same weights.

    Raises:
        InputError: The directory holds sweeps with other settings, or a model can score no dataset.
    """
    # These imports are slow.
    from tabjepa.evaluation.models import load_model
    from tabjepa.evaluation.sweeps import sweep_dataset

    for file in sorted(find_corrupt_sweeps(output_directory), key=str):
        logger.warning("%s or its settings are corrupt, so it is regenerated", file)
        file.remove_recursively()
    settings_file = output_directory / SWEEP_SETTINGS_FILE_NAME
    requested_settings = settings.model_dump(mode="json", exclude={"baselines"})
    if output_directory.is_file() or (settings_file.exists() and settings_file.read_json() != requested_settings):
        raise InputError(
            f"{output_directory} is a file, or holds sweeps with other settings. Use the same settings, or move it"
        )

    for number, swept_model in enumerate(models, start=1):
        model = load_model(swept_model.model, settings.protocol, trust_code=trust_code)
        weights_digest = model.weights_sha256.encode()
        scores_file = swept_model.get_scores_file(output_directory)
        digest_file = get_weights_digest_file(scores_file)
        if scores_file.exists() and digest_file.exists() and digest_file.read_bytes() == weights_digest:
            continue
        logger.info("%d/%d sweeping %s", number, len(models), swept_model.model)
        rows = [row for dataset in datasets for row in sweep_dataset(model, dataset, settings)]
        if all("error" in row for row in rows):
            raise InputError(f"{swept_model.model} could score no table of {settings.suite}: {rows[0]['error']}")
        settings_file.write_json(requested_settings)
        write_scores(scores_file, make_scores_frame(rows, leading_columns=("sweep", "level")))
        digest_file.write_bytes(weights_digest)
