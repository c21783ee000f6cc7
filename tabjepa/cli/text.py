"""The commands below `tabjepa text`: TextTabBench's datasets, benchmark, counterexamples and curation rules."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from tabjepa.cli.options import (
    EMBEDDER_CHOICES,
    FAILURE_EXIT_CODE,
    REDUCER_CHOICES,
    TABLE_FORMATS,
    CheckpointOption,
    LocalOption,
    TargetOption,
    TaskOption,
    TextColumnsOption,
    exit_on_interrupt,
)
from tabjepa.cli.output import print_tables

MODEL_CHOICES = "A checkpoint, default, xgboost, autogluon, linear, histgb, or package.module:Estimator."
DEFAULT_EMBEDDERS = ("ngram", "gap", "bert")
DEFAULT_REDUCERS = ("shap",)
DEFAULT_MODELS = ("default", "xgboost")

AutogluonPythonOption = Annotated[
    str | None,
    Option("--autogluon-python", metavar="PATH", help="For --model autogluon: an interpreter that has AutoGluon."),
]

app = Typer(help="Benchmark and audit tables with text columns.", no_args_is_help=True, rich_markup_mode=None)


def _format_repeatable_help(choices: str, defaults: tuple[str, ...]) -> str:
    return f"{choices} Repeatable. Default: {', '.join(defaults)}."


@app.command("prepare")
def prepare_suite(
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="The suite directory to write.")],
    dataset_names: Annotated[
        list[str] | None, Argument(metavar="[DATASET]...", help="The datasets to prepare. Default: all 13.")
    ] = None,
    raw_directory: Annotated[
        Path | None, Option("--raw", metavar="DIR", help="The raw files. Default: download them with kagglehub.")
    ] = None,
) -> None:
    """Prepare TextTabBench's datasets from their raw Kaggle files. Run it again to retry failed datasets."""
    from tabjepa.api.text import prepare_text_suite

    prepare_text_suite(dataset_names or [], raw_directory, output_directory)
    print(f"Next: tabjepa text benchmark --suite {output_directory} --out DIR")


@app.command("benchmark")
def run_benchmark(
    suite: Annotated[str, Option("--suite", metavar="DIR", help="A suite directory, such as `text prepare` writes.")],
    output_directory: Annotated[
        str, Option("--out", metavar="DIR", help="The output directory: a local path or an s3:// address.")
    ],
    datasets: Annotated[
        list[str] | None, Option("--dataset", help="A dataset of the suite. Repeatable. Default: all.")
    ] = None,
    embedders: Annotated[
        list[str] | None,
        Option("--embedder", help=_format_repeatable_help(f"raw, {EMBEDDER_CHOICES}", DEFAULT_EMBEDDERS)),
    ] = None,
    reducers: Annotated[
        list[str] | None,
        Option("--reducer", help=_format_repeatable_help(f"none, {REDUCER_CHOICES}", DEFAULT_REDUCERS)),
    ] = None,
    models: Annotated[
        list[str] | None, Option("--model", help=_format_repeatable_help(MODEL_CHOICES, DEFAULT_MODELS))
    ] = None,
    fold_count: Annotated[int, Option("--folds", help="The number of cross-validation folds.")] = 5,
    max_row_count: Annotated[int, Option("--rows", help="The maximum number of rows of a dataset.")] = 3_000,
    max_feature_count: Annotated[
        int, Option("--features", help="The maximum number of structured and text features together.")
    ] = 300,
    tracking_uri: Annotated[
        str | None,
        Option("--tracking-uri", help="The MLflow store. Default: MLFLOW_TRACKING_URI, or else SQLite in --out."),
    ] = None,
    local: LocalOption = False,
    autogluon_python: AutogluonPythonOption = None,
) -> None:
    """Cross-validate datasets x embedders x reducers x models, with and without text. Run it again to resume."""
    from tabjepa.api.text import BenchmarkRequest, run_text_benchmark

    request = BenchmarkRequest(
        suite=suite,
        datasets=datasets or [],
        embedders=embedders or DEFAULT_EMBEDDERS,
        reducers=reducers or DEFAULT_REDUCERS,
        models=models or DEFAULT_MODELS,
        fold_count=fold_count,
        max_row_count=max_row_count,
        max_feature_count=max_feature_count,
        autogluon_python=autogluon_python,
    )
    with exit_on_interrupt():
        result = run_text_benchmark(request, output_directory, tracking_uri=tracking_uri, local=local)
    print_tables(*result.tables)
    print(f"\nThese tables, and each fold's score: {result.output_directory / '*.csv'}")
    if result.ui_instructions is not None:
        print(f"MLflow: {result.ui_instructions}")
    if result.failed_count:
        raise Exit(FAILURE_EXIT_CODE)


@app.command("counterexamples")
def run_counterexamples(
    suite: Annotated[str, Option("--suite", help="The suite whose first five binary datasets are used.")] = "builtin",
    embedders: Annotated[
        list[str] | None, Option("--embedder", help=_format_repeatable_help(EMBEDDER_CHOICES, DEFAULT_EMBEDDERS))
    ] = None,
    reducer: Annotated[str, Option("--reducer", help=REDUCER_CHOICES)] = "pca",
    model: Annotated[str, Option("--model", help=MODEL_CHOICES)] = "default",
    output_file: Annotated[Path | None, Option("--out", metavar="FILE", help="Also write the scores here.")] = None,
    autogluon_python: AutogluonPythonOption = None,
) -> None:
    """Leak the label into a text column, verbatim and in three obfuscated forms, and test which embedders find it."""
    from tabjepa.api import text

    table = text.run_counterexamples(
        suite,
        embedders=embedders or DEFAULT_EMBEDDERS,
        reducer=reducer,
        model=model,
        output_file=output_file,
        autogluon_python=autogluon_python,
    )
    print_tables(table)


@app.command("audit")
def audit_table(
    table_file: Annotated[Path, Argument(metavar="TABLE", help=f"A {TABLE_FORMATS} file.")],
    target: TargetOption,
    text_columns: TextColumnsOption = None,
    task: TaskOption = "auto",
    embedder: Annotated[str, Option("--embedder", help=EMBEDDER_CHOICES)] = "ngram",
    checkpoint: CheckpointOption = "default",
) -> None:
    """Check that a table has free text, and signal in both its text and its other columns. Exit with 1 if not."""
    from tabjepa.api.text import audit_table_file

    result = audit_table_file(
        table_file, target, text_columns=text_columns, task=task, embedder=embedder, checkpoint=checkpoint
    )
    print_tables(*result.tables)
    if not result.passed:
        raise Exit(FAILURE_EXIT_CODE)
