"""The commands `predict` and `finetune`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tabjepa.cli.options import (
    EMBEDDER_CHOICES,
    REDUCER_CHOICES,
    TABLE_FORMATS,
    CheckpointOption,
    SeedOption,
    TargetOption,
    TaskOption,
    TextColumnsOption,
    TrustCodeOption,
)
from tabjepa.errors import InputError

MAX_FINETUNING_STEP_COUNT = 10**6
COLUMN_TYPE_HELP = (
    "How to parse a column: number, decimal-point, decimal-comma, date, day-first, month-first, time, category or "
    "text. Repeatable."
)


def predict_column(
    train_file: Annotated[Path, Argument(metavar="TRAIN", help=f"The labeled rows: {TABLE_FORMATS}.")],
    test_file: Annotated[Path, Argument(metavar="TEST", help="The rows to predict. Columns can be in any order.")],
    target: TargetOption,
    checkpoint: CheckpointOption = "default",
    output_file: Annotated[
        Path | None, Option("--out", metavar="FILE", help="A .csv, .tsv or .parquet file. Default: CSV on stdout.")
    ] = None,
    task: TaskOption = "auto",
    coverage: Annotated[float, Option("--coverage", help="The coverage of a regression's interval.")] = 0.8,
    categorical_columns: Annotated[
        list[str] | None, Option("--categorical", metavar="COLUMN", help="A column of categories. Repeatable.")
    ] = None,
    text_embedder: Annotated[
        str, Option("--text", help=f"The embedder of free text: auto, none, {EMBEDDER_CHOICES}")
    ] = "ngram",
    text_reducer: Annotated[
        str | None, Option("--text-reducer", help=f"The reducer of text embeddings: {REDUCER_CHOICES}")
    ] = None,
    text_columns: TextColumnsOption = None,
    trust_code: TrustCodeOption = False,
    passthrough_columns: Annotated[
        list[str] | None, Option("--keep", metavar="COLUMN", help="A column of TEST to copy to the output. Repeatable.")
    ] = None,
    column_types: Annotated[list[str] | None, Option("--type", metavar="COLUMN=TYPE", help=COLUMN_TYPE_HELP)] = None,
) -> None:
    """Predict a column of TEST from the rows of TRAIN, with class probabilities or an interval."""
    from tabjepa.api.prediction import predict_from_files
    from tabjepa.tables.io.writer import format_csv

    predictions = predict_from_files(
        train_file,
        test_file,
        target,
        checkpoint=checkpoint,
        output_file=output_file,
        task=task,
        coverage=coverage,
        categorical_columns=categorical_columns or [],
        text_columns=text_columns or [],
        column_types=_parse_column_types(column_types or []),
        passthrough_columns=passthrough_columns or [],
        text_embedder=text_embedder,
        text_reducer=text_reducer,
        trust_code=trust_code,
    )
    if output_file is None:
        sys.stdout.write(format_csv(predictions))


def finetune_checkpoint(
    table_files: Annotated[list[Path], Argument(metavar="TABLE...", help=f"{TABLE_FORMATS} files.")],
    target: TargetOption,
    output_directory: Annotated[
        str, Option("--out", metavar="CHECKPOINT", help="A new directory: a local path or an s3:// address.")
    ],
    checkpoint: CheckpointOption = "default",
    task: TaskOption = "auto",
    step_count: Annotated[
        int, Option("--steps", min=1, max=MAX_FINETUNING_STEP_COUNT, help="The maximum number of training steps.")
    ] = 200,
    learning_rate: Annotated[float, Option("--learning-rate", help="The optimizer's learning rate.")] = 1e-3,
    seed: SeedOption = 0,
    trust_code: TrustCodeOption = False,
) -> None:
    """Fine-tune a checkpoint on your tables. If held-out rows show no improvement, the original is written."""
    from tabjepa.api.prediction import finetune_on_files

    reduction = finetune_on_files(
        table_files,
        target,
        output_directory,
        checkpoint=checkpoint,
        task=task,
        step_count=step_count,
        learning_rate=learning_rate,
        seed=seed,
        trust_code=trust_code,
    )
    print(
        f"The loss on held-out rows changed by {-reduction.mean:+.1%} (standard error {reduction.standard_error:.1%})."
    )
    if reduction.is_significant:
        print(f"{output_directory} is the fine-tuned checkpoint.")
    else:
        print(f"{output_directory} is the original checkpoint, since fine-tuning gave no significant improvement.")


def _parse_column_types(assignments: list[str]) -> dict[str, str]:
    column_types = {}
    for assignment in assignments:
        column, separator, column_type = assignment.rpartition("=")
        if not separator:
            raise InputError(f"--type {assignment} should be COLUMN=TYPE")
        column_types[column] = column_type.strip().lower()
    return column_types
