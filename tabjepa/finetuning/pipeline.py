"""Further training of a checkpoint on a user's tables. The result is kept only if it lowers the held-out loss."""

import hashlib
import logging
from collections.abc import Hashable, Mapping
from concurrent.futures import Future

import numpy as np
import pandas as pd
import torch

from tabjepa.devices import select_device
from tabjepa.errors import InputError
from tabjepa.estimators.feature_encoding import FeatureEncoder
from tabjepa.finetuning.holdout import HoldoutSplit, LossReduction, measure_loss_reduction, split_tables
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.model.checkpoint_config import (
    CONFIG_FILE_NAME,
    CheckpointConfig,
    copy_checkpoint,
    locate_checkpoint,
    read_checkpoint_config,
)
from tabjepa.prior.real_table_files import MAX_CELL_COUNT, make_real_table
from tabjepa.prior.real_tables import CLASS_TARGET, NO_TARGET, NUMERIC_TARGET, RealTable, register_tables
from tabjepa.prior.sampling import BatchKey, make_packed_batch
from tabjepa.storage import Location
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.early_stopping import ValidationMetrics
from tabjepa.training.recipe import Recipe
from tabjepa.training.run_directory import RunDirectory
from tabjepa.training.trainer import TrainerCallback, run_training

MAX_EPISODE_ROWS = 512
MAX_EPISODE_CLASSES = 256
VALIDATION_INTERVAL_STEPS = 25
# This many validations never pass, so training always reaches its last step.
UNLIMITED_PATIENCE = 10**6

logger = logging.getLogger(__name__)


class _LossLogger(TrainerCallback):
    def on_validation(self, validation: ValidationMetrics) -> None:
        logger.info("step %d: training loss %.3f", validation["step"], validation["train_value_loss"])


def finetune_checkpoint(
    tables: Mapping[str, pd.DataFrame],
    target: Hashable,
    output_directory: Location,
    checkpoint: str = "default",
    *,
    task: str = "auto",
    steps: int = 200,
    learning_rate: float = 1e-3,
    seed: int = 0,
    trust_code: bool = False,
) -> LossReduction:
    """Train all weights of a checkpoint on episodes from `tables`, and compare it with the original on held-out rows.

    If it is interrupted, the same call resumes from the directory `<output_directory>.finetuning`.

    Args:
        tables: The tables, by the names that errors use for them. Text is treated as categories.
        target: The name of the target column in every table.
        output_directory: A new directory. It gets the fine-tuned checkpoint if the reduction of the loss is
            significant, and otherwise a copy of the original.
        checkpoint: The address of the checkpoint to start from.
        task: "classification", "regression", or "auto" to infer it for each table.
        steps: The number of training steps, each on one episode of up to `MAX_EPISODE_ROWS` rows.
        learning_rate: The optimizer's learning rate after its warmup.
        seed: Seeds the held-out rows and the training.
        trust_code: Whether a checkpoint with custom components may run the Python files that it holds.

    Returns:
        The reduction of the held-out loss, which is 0 if training diverged.

    Raises:
        InputError: If `output_directory` exists, or a table or the checkpoint cannot be used.
    """
    if output_directory.is_file() or output_directory.list_names():
        raise InputError(f"{output_directory} exists already; name a new directory")
    cell_count = sum(table.size for table in tables.values())
    if cell_count > MAX_CELL_COUNT:
        raise InputError(f"the tables have {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}")
    original = locate_checkpoint(checkpoint)
    splits = split_tables(tables, target, task, seed)
    network = load_checkpoint(original, trust_code)
    config = read_checkpoint_config(original)
    recipe = _make_recipe(checkpoint, config, [_encode_training_rows(split) for split in splits], steps, learning_rate)

    # The run is named by its inputs, so that the same call resumes it and no other does.
    run_digest = hashlib.sha256(f"{recipe.model_dump_json()}{seed}".encode()).hexdigest()
    working_directory = output_directory.parent / f"{output_directory.name}.finetuning"
    run = RunDirectory(working_directory / run_digest[:16])
    distributed = DistributedContext(select_device("auto"))
    result = run_training(recipe, seed, run, _generate_batch, distributed, _LossLogger(), network)
    if result.has_diverged:
        logger.warning("training diverged (%s); try a lower --learning-rate", result.cause)
        reduction = LossReduction(mean=0.0, standard_error=0.0)
    else:
        _restore_pretraining_prior(run.final_checkpoint, config)
        reduction = measure_loss_reduction(splits, original, run.final_checkpoint)

    copy_checkpoint(run.final_checkpoint if reduction.is_significant else original, output_directory)
    run.root.remove_recursively()
    if not working_directory.list_names():
        working_directory.remove_recursively()
    return reduction


def _encode_training_rows(split: HoldoutSplit) -> RealTable:
    """Return a split's training rows with the features that the estimators would compute."""
    target = split.target[~split.is_held_out]
    frame = split.features[~split.is_held_out]
    features = FeatureEncoder().fit_transform(frame, target, split.is_classification, categorical_columns=())
    roles = [NO_TARGET] * features.shape[1] + [CLASS_TARGET if split.is_classification else NUMERIC_TARGET]
    return make_real_table(np.column_stack([features, target]), roles)


def _make_recipe(
    checkpoint: str, config: CheckpointConfig, tables: list[RealTable], step_count: int, learning_rate: float
) -> Recipe:
    """Return a recipe that continues the checkpoint on `tables`, within the table sizes of its pretraining."""
    row_count = min(MAX_EPISODE_ROWS, max(config.prior.rows))
    feature_count = min(max(table.values.shape[1] for table in tables) - 1, max(config.prior.features))
    pretraining_masking = config.training.get("recipe", {}).get("masking", {})
    context_share = pretraining_masking.get("context_share")
    context_settings = {"context_share": context_share} if context_share else {}
    return Recipe.model_validate(
        {
            "prior": {
                "name": "tables",
                "sha256": register_tables(tables),
                "batch_size": 1,
                "rows": (row_count, row_count),
                "features": (feature_count, feature_count),
                "max_cells": row_count * (feature_count + 1),
                "max_classes": min(config.model.max_classes, MAX_EPISODE_CLASSES),
                "missing_share": 0,
            },
            "model": config.model,
            "masking": {"policies": ["target"], **context_settings},
            "optimizer": {"learning_rate": learning_rate, "betas": (0.9, 0.99), "warmup_steps": step_count // 10},
            "stop": {
                "max_steps": step_count,
                "every": VALIDATION_INTERVAL_STEPS,
                "patience": UNLIMITED_PATIENCE,
                "metric": "target_column_value_mse",
            },
            "validation": {"batches": 1, "masking": context_settings},
            "init_from": {"checkpoint": checkpoint, "sha256": config.weights_sha256, "earlier": 1},
            # Compiling would take longer than it saves in a few hundred steps.
            "compute": {"threads": torch.get_num_threads(), "prefetch": 1, "compile": False},
        }
    )


def _generate_batch(key: BatchKey) -> Future[bytes]:
    """Generate a batch in this process, and return it as a completed future."""
    future: Future[bytes] = Future()
    future.set_result(make_packed_batch(key))
    return future


def _restore_pretraining_prior(checkpoint_directory: Location, original_config: CheckpointConfig) -> None:
    """Record the original's prior in a fine-tuned checkpoint, since the estimators size their views by it."""
    config_file = checkpoint_directory / CONFIG_FILE_NAME
    config = config_file.read_json()
    config["training"]["prior"] = original_config.prior.model_dump(mode="json")
    config_file.write_json(config)
