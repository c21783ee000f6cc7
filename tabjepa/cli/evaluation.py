"""The commands `fetch`, `score`, `compare`, `leaderboard` and `sweep`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tabjepa.cli.options import JsonOption, TrustCodeOption
from tabjepa.cli.output import print_json, print_summary, print_tables, print_warnings
from tabjepa.errors import InputError

if TYPE_CHECKING:
    from tabjepa.api.evaluation import Ranking
    from tabjepa.statistics.sign_test import WinLossBreakdown

SUITE_HELP = "builtin, paper, tabarena, openml:ID,ID, openml-suite:ID, or a directory with an index.csv."
MODEL_HELP = "A checkpoint, default, linear, histgb, catboost, FILE.py:Estimator or package.module:Estimator."
SCORES_HELP = "A scores file, or published scores: paper:ds, paper:jepa, paper:linear or paper:histgb."

MaxRowsOption = Annotated[int, Option("--rows", help="The maximum number of context rows.")]
MaxFeaturesOption = Annotated[int, Option("--features", help="The maximum number of features.")]


def fetch_suite(
    suite: Annotated[
        str, Argument(metavar="[SUITE]", help="paper, tabarena, openml:ID,ID or openml-suite:ID.")
    ] = "paper",
) -> None:
    """Download a suite from OpenML, for scoring offline. Run it again to retry failed downloads."""
    from tabjepa.api.evaluation import download_suite

    result = download_suite(suite)
    print(f"{result.cached_count} of {result.dataset_count} datasets are in {result.cache_directory}")


def score_model(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    output_file: Annotated[Path, Option("--out", metavar="SCORES.csv", help="The scores file to write.")],
    suite: Annotated[str, Option("--suite", help=SUITE_HELP)] = "builtin",
    protocol: Annotated[str, Option("--protocol", help="paper, fair, replica or tabarena.")] = "paper",
    max_row_count: MaxRowsOption = 1024,
    max_feature_count: MaxFeaturesOption = 64,
    trust_code: TrustCodeOption = False,
    max_split_count: Annotated[
        int | None,
        Option("--splits", help="The maximum number of splits of a dataset. Default: 3, or all of tabarena's folds."),
    ] = None,
) -> None:
    """Score a model on each dataset of a suite: accuracy, AUROC, log loss and calibration error, or R²."""
    from tabjepa.api import evaluation

    result = evaluation.score_model(
        model,
        output_file,
        suite=suite,
        protocol=protocol,
        max_row_count=max_row_count,
        max_feature_count=max_feature_count,
        max_split_count=max_split_count,
        trust_code=trust_code,
    )
    means = ", ".join(f"{metric} {mean:.3f}" for metric, mean in result.means.items())
    print(f"{result.scores['score'].count()} of {len(result.scores)} tables scored in {output_file}: mean {means}")
    if result.generated_fold_count:
        print(
            f"This is no TabArena result: {result.generated_fold_count} table(s) were scored on generated folds "
            "instead of OpenML's."
        )
    for error in result.errors:
        print(f"Not scored: {error}")


def compare_scores(
    file_a: Annotated[Path, Argument(metavar="A.csv", help=SCORES_HELP)],
    file_b: Annotated[Path, Argument(metavar="B.csv", help="The scores to compare with, in the same forms.")],
    metric: Annotated[
        str, Option("--metric", help="A column of both files, or accuracy or r2 for the score of one task.")
    ] = "score",
    as_json: JsonOption = False,
) -> None:
    """Count A's wins and losses against B with the exact sign test: by task, class count, benchmark and name."""
    from tabjepa.api.evaluation import compare_score_files

    result = compare_score_files(file_a, file_b, metric)
    comparison = result.comparison
    print_warnings(result.warnings)
    if as_json:
        print_json(
            {
                **_convert_breakdown_to_json(comparison),
                "one_per_name": _convert_breakdown_to_json(comparison.one_per_name),
                "left_out": list(comparison.left_out),
                "causes": comparison.left_out,
                "warnings": result.warnings,
            }
        )
        return
    from tabjepa.report.contrast_tables import make_breakdown_table, make_excluded_datasets_table

    breakdown_table = make_breakdown_table(f"{file_a} (A) against {file_b} (B)", comparison)
    print_tables(breakdown_table, make_excluded_datasets_table(comparison.left_out))


def rank_models(
    files: Annotated[list[Path], Argument(metavar="SCORES.csv...", help=SCORES_HELP)],
    metric: Annotated[
        str | None,
        Option("--metric", help="The column to rank by. Default: task_error if every file has it, or else score."),
    ] = None,
    anchor: Annotated[
        str | None, Option("--anchor", metavar="NAME", help="The model that gets 1000 points. Default: the mean.")
    ] = None,
    allow_mixed_protocols: Annotated[bool, Option("--mixed", help="Allow scores from different protocols.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Rank models by Elo, with confidence intervals, mean rank and time."""
    from tabjepa.api.evaluation import rank_score_files

    ranking = rank_score_files(files, metric=metric, anchor=anchor, allow_mixed_protocols=allow_mixed_protocols)
    print_warnings(ranking.warnings)
    if as_json:
        print_json({"metric": ranking.metric, **asdict(ranking.leaderboard), "warnings": ranking.warnings})
    else:
        _print_ranking(ranking)


def run_sweep(
    sources: Annotated[
        list[str], Argument(metavar="DIR | MODEL...", help=f"One study directory, or models. {MODEL_HELP}")
    ],
    output_directory: Annotated[
        str | None,
        Option("--out", metavar="DIR", help="Required for models. The results of a study go to its _sweeps directory."),
    ] = None,
    suite: Annotated[str | None, Option("--suite", help=f"{SUITE_HELP} Default: the study's, or builtin.")] = None,
    max_row_count: MaxRowsOption = 256,
    max_feature_count: MaxFeaturesOption = 12,
    split_count: Annotated[int, Option("--splits", help="The number of random splits of each dataset.")] = 3,
    trust_code: TrustCodeOption = False,
) -> None:
    """Score finished checkpoints with shorter contexts, feature noise, label noise and missing cells, and plot it."""
    if output_directory is None and len(sources) > 1:
        raise InputError("Pass either one study directory, or models and --out")
    from tabjepa.api.sweeps import SweepOptions, sweep_models, sweep_study
    from tabjepa.report.score_tables import make_sweeps_table

    options = SweepOptions(suite, max_row_count, max_feature_count, split_count, trust_code)
    if output_directory is None:
        result = sweep_study(sources[0], options)
    else:
        result = sweep_models(sources, output_directory, options)
    if result.study_summary is not None:
        print_summary(result.study_summary)
    if result.plot_file is not None:
        print(f"Plots: {result.plot_file}")
    print_tables(make_sweeps_table(result.scores))


def _convert_breakdown_to_json(breakdown: "WinLossBreakdown") -> dict[str, Any]:
    fields = asdict(breakdown)
    return {**fields["by_task"], "by_classes": fields["by_classes"], "by_benchmark": fields["by_benchmark"]}


def _print_ranking(ranking: "Ranking") -> None:
    from tabjepa.report.tables import TextTable, format_number

    leaderboard = ranking.leaderboard
    header = ["model", "Elo", "95% CI low", "95% CI high", "mean rank", "seconds"]
    rows = [
        [
            standing.model,
            *(f"{rating:.0f}" for rating in (standing.elo, *standing.interval)),
            f"{standing.mean_rank:.2f}",
            format_number(standing.seconds, ".3g"),
        ]
        for standing in leaderboard.standings
    ]
    notes = [
        f"Ranked by {ranking.metric} on the {leaderboard.tables} dataset(s) that every model scored. "
        "Seconds are the median for one fold.",
        "Elo ratings depend on the set of models, so they are not comparable with those of another leaderboard.",
    ]
    excluded_rows = [[dataset, model] for dataset, model in leaderboard.left_out.items()]
    print_tables(
        TextTable("Leaderboard", header, rows, notes),
        TextTable("Excluded datasets", ["dataset", "model without a score"], excluded_rows),
    )
