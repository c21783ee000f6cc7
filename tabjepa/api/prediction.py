"""Prediction and fine-tuning on table files."""

import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tabjepa.api.outputs import validate_output_file
from tabjepa.errors import InputError
from tabjepa.model.checkpoint_config import locate_checkpoint, read_checkpoint_config, register_checkpoint_code
from tabjepa.storage import Location
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.io.reader import read_table, read_train_test
from tabjepa.tables.io.writer import validate_table_suffix, write_table

if TYPE_CHECKING:
    from tabjepa.finetuning.pipeline import LossReduction


def predict_from_files(
    train_file: Path,
    test_file: Path,
    target: str,
    *,
    checkpoint: str,
    output_file: Path | None,
    task: str,
    coverage: float,
    categorical_columns: Sequence[str],
    text_columns: Sequence[str],
    column_types: Mapping[str, str],
    passthrough_columns: Sequence[str],
    text_embedder: str,
    text_reducer: str | None,
    trust_code: bool,
) -> pd.DataFrame:
    """Predict the column `target` for each row of `test_file`, with `train_file` as the context.

    Args:
        train_file: The labeled rows.
        test_file: The rows to predict.
        target: The name of the target column.
        checkpoint: The address of the checkpoint.
        output_file: A file to write the predictions to, if any.
        task: "auto", "classification" or "regression".
        coverage: The probability that a regression's interval contains the target.
        categorical_columns: Columns to treat as categories.
        text_columns: Columns to treat as free text. If empty, they are detected.
        column_types: How to parse each named column. This overrides `categorical_columns`.
        passthrough_columns: Columns of `test_file` to copy to the output.
        text_embedder: The name of the embedder of free text.
        text_reducer: The name of the reducer of text embeddings, or None for the default.
        trust_code: Allow the checkpoint to run its custom code.

    Returns:
        The passthrough columns, the prediction, and its class probabilities or interval.
    """
    if output_file is not None:
        _validate_predictions_file(output_file, input_files=(train_file, test_file))
    checkpoint_directory = locate_checkpoint(checkpoint)
    register_checkpoint_code(checkpoint_directory, read_checkpoint_config(checkpoint_directory).model, trust_code)

    requested_types = {**dict.fromkeys([*categorical_columns, *text_columns], "category"), **column_types}
    train, test, passthrough = read_train_test(
        train_file, test_file, target, task, requested_types, passthrough_columns
    )
    typed_columns = find_columns(list(requested_types), list(train), train_file)
    types_by_column = dict(zip(typed_columns, requested_types.values(), strict=True))
    (target_column,) = find_columns([target], list(train), train_file)
    if types_by_column.pop(target_column, None) in ("category", "text") and task == "auto":
        task = "classification"

    from tabjepa.estimators.prediction import predict_table

    predictions = predict_table(
        train,
        test,
        target,
        task,
        coverage,
        checkpoint=str(checkpoint_directory),
        categorical=[column for column, column_type in types_by_column.items() if column_type == "category"],
        text=text_embedder,
        text_reducer=text_reducer,
        text_columns=_select_text_columns(train, target_column, text_columns, types_by_column),
        trust_code=trust_code,
    )
    for column in passthrough:
        if column in predictions:
            raise InputError(f"--keep {column}: the predictions have a column of that name. Rename it in {test_file}.")
    output = passthrough.reset_index(drop=True).join(predictions.reset_index(drop=True))
    if output_file is not None:
        write_table(output_file, output)
    return output


def finetune_on_files(
    table_files: Sequence[Path],
    target: str,
    output_directory: str,
    *,
    checkpoint: str,
    task: str,
    step_count: int,
    learning_rate: float,
    seed: int,
    trust_code: bool,
) -> "LossReduction":
    """Fine-tune `checkpoint` to predict the column `target` of each file, and save it to `output_directory`.

    Returns:
        The relative reduction of the loss on held-out rows. Unless it is significant, the original weights are saved.
    """
    if not 0 < learning_rate < math.inf:
        raise InputError(f"--learning-rate should be above 0, not {learning_rate}")
    tables = {str(file): read_table(file, target, task) for file in table_files}

    from tabjepa.finetuning.pipeline import finetune_checkpoint

    return finetune_checkpoint(
        tables,
        target,
        Location.from_address(output_directory),
        checkpoint,
        task=task,
        steps=step_count,
        learning_rate=learning_rate,
        seed=seed,
        trust_code=trust_code,
    )


def _validate_predictions_file(output_file: Path, input_files: Sequence[Path]) -> None:
    validate_output_file(output_file)
    validate_table_suffix(output_file)
    if output_file.exists() and any(file.exists() and output_file.samefile(file) for file in input_files):
        raise InputError(f"--out {output_file} is one of the input files")


def _select_text_columns(
    train: pd.DataFrame,
    target_column: Hashable,
    text_columns: Sequence[str],
    types_by_column: Mapping[Hashable, str],
) -> list[str] | None:
    """Add the columns of type "text" to the named or detected ones. None leaves detection to the estimator."""
    from tabjepa.text.strings import is_free_text

    typed_as_text = [str(column) for column, column_type in types_by_column.items() if column_type == "text"]
    if text_columns:
        return [*text_columns, *typed_as_text]
    if not typed_as_text:
        return None
    untyped_columns = [column for column in train if column != target_column and column not in types_by_column]
    return [column for column in untyped_columns if is_free_text(train[column])] + typed_as_text
