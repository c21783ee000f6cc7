"""The arguments, flags, exit codes and signal handling that several commands share."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

FAILURE_EXIT_CODE = 1
INVALID_INPUT_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130
MAX_SEED = 2**32 - 1

EMBEDDER_CHOICES = "ngram, chars, gap, fasttext, bert, fasttext:MODEL or bert:MODEL."
REDUCER_CHOICES = "ridge, shap, pca, lasso or ttest."
TABLE_FORMATS = "CSV, TSV, Parquet, Excel or ARFF"

StudyArgument = Annotated[
    Path, Argument(metavar="STUDY.yaml", help="A study file, or the name of a bundled study, such as smoke.")
]
OverridesOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a dotted key with a YAML value. Repeatable.")
]
LocalOption = Annotated[bool, Option("--local", help="Run in this process, without Ray or MLflow.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
SeedOption = Annotated[int, Option("--seed", min=0, max=MAX_SEED, help="The random seed.")]
TrustCodeOption = Annotated[bool, Option("--trust-code", help="Allow a checkpoint to run its custom code.")]
CheckpointOption = Annotated[
    str,
    Option("--checkpoint", metavar="PATH", help="A checkpoint directory, an s3:// or hf:// address, or an MLflow URI."),
]
TargetOption = Annotated[str, Option("--target", metavar="COLUMN", help="The column to predict.")]
TaskOption = Annotated[str, Option("--task", help="auto, classification or regression.")]
TextColumnsOption = Annotated[
    list[str] | None,
    Option("--text-column", metavar="COLUMN", help="A column of free text. Repeatable. Default: detect them."),
]

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Stop a resumable command cleanly on SIGINT or SIGTERM, which `ray job stop`, Slurm and Kubernetes send."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        logger.info("The command was interrupted. Run it again to resume.")
        raise Exit(INTERRUPTED_EXIT_CODE) from None
