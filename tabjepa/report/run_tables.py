"""Tables about a study's training: the status, cost and final metrics of its runs, and its tuning trials."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from tabjepa.report.results import ReportData
from tabjepa.report.tables import ReportTable
from tabjepa.study.status import RunStatus
from tabjepa.study.tuning import TrialOutcome, compute_round_sizes

MAX_LISTED_FAILURES = 20
SECONDS_PER_HOUR = 3600


def make_runs_table(statuses: Sequence[RunStatus]) -> ReportTable:
    """Tabulate the status of each run, with the causes of failures as notes."""
    rows = [
        {
            "run": status.run,
            "state": f"{status.state}: {status.stop_reason}" if status.stop_reason else status.state,
            "step": status.step,
            "max steps": status.max_steps,
            "metric": status.metric,
            "best": status.best,
            "constant": status.constant,
            "patience": status.patience_left,
            "steps/s": status.steps_per_second,
            "waiting": status.waiting_share,
        }
        for status in statuses
    ]
    notes = [f"{status.run} failed: {status.cause}" for status in statuses if status.cause]
    omitted_count = len(notes) - MAX_LISTED_FAILURES
    if omitted_count > 0:
        notes[MAX_LISTED_FAILURES:] = [f"{omitted_count} more failed; `tabjepa status --json` has each cause."]
    return ReportTable(
        "Runs",
        pd.DataFrame(rows),
        notes,
        formats={"steps/s": ".3g", "waiting": ".0%"},
        labels={"constant": "mean predictor", "patience": "patience left", "waiting": "data wait"},
    )


def make_cost_table(data: ReportData) -> ReportTable | None:
    """Tabulate the steps, FLOPs and time that each arm's finished runs took."""
    rows = [
        {
            "arm": arm,
            "steps": curve["total_steps"].max(),
            "FLOPs": curve["total_flops"].max(),
            "hours": curve["total_seconds"].max() / SECONDS_PER_HOUR,
        }
        for arm in data.manifest.arms
        for curve in data.get_finished_curves(arm)
    ]
    if not rows:
        return None
    runs_by_arm = pd.DataFrame(rows).groupby("arm", sort=False)
    means = runs_by_arm.mean()
    ratios = (means / means.iloc[0]).set_axis(["step ratio", "FLOP ratio", "time ratio"], axis=1)
    stop_reasons = pd.Series(_summarize_stop_reasons(data.statuses), means.index, name="stops")
    note = (
        "Costs include earlier stages, and exclude time spent waiting for data. Ratios are relative to the first row. "
        "Only a run that stopped at a plateau shows the cost of converging."
    )
    return ReportTable(
        "Training cost",
        pd.concat([stop_reasons, means, ratios], axis=1),
        [note],
        formats={"steps": ".0f", "FLOPs": ".3g", "hours": ".3g", **dict.fromkeys(ratios, ".2f")},
        stds=runs_by_arm.std(),
        labels={"stops": "stop reasons"},
    )


def _summarize_stop_reasons(statuses: Sequence[RunStatus]) -> dict[str, str]:
    """Return text such as "2 plateau, 1 step_cap" for each arm."""
    counts_by_arm: dict[str, Counter[str]] = defaultdict(Counter)
    for status in statuses:
        if status.stop_reason:
            counts_by_arm[status.run_id.arm][status.stop_reason] += 1
    return {
        arm: ", ".join(f"{count} {reason}" for reason, count in counts.items()) for arm, counts in counts_by_arm.items()
    }


def make_final_metrics_table(data: ReportData) -> ReportTable | None:
    """Tabulate the last validation metrics of each arm's finished runs, as in table 2 of the paper."""
    rows = []
    for arm, recipe in data.manifest.recipes.items():
        prefix = recipe.stop.task_prefix
        for curve in data.get_finished_curves(arm):
            last_metrics = curve.iloc[-1]
            errors = curve[f"{prefix}value_mse"]
            rows.append(
                {
                    "arm": arm,
                    "prior": recipe.prior.name,
                    "head reads": recipe.model.head_reads,
                    "hidden": "target column" if prefix else "cells",
                    "value MSE": errors.iloc[-1],
                    "constant map": last_metrics.get(f"{prefix}constant_mse"),
                    "minimum": errors.min(),
                    "at step": errors.idxmin(),
                    "rank": last_metrics.get("target_rank"),
                    "accuracy": last_metrics.get("accuracy"),
                    "R²": last_metrics.get("r2"),
                }
            )
    if not rows:
        return None
    keys = ["arm", "prior", "head reads", "hidden"]
    runs_by_arm = pd.DataFrame(rows).set_index(keys).astype(float).groupby(keys, sort=False, dropna=False)
    note = (
        "Mean ± standard deviation over seeds, at each run's last validation. Hidden: the cells that the validation "
        "task masks. Rank: the effective rank of the target embeddings."
    )
    return ReportTable(
        "Final validation metrics",
        runs_by_arm.mean(),
        [note],
        formats={"at step": ".0f", "rank": ".1f"},
        stds=runs_by_arm.std(),
        labels={"constant map": "mean predictor MSE", "minimum": "minimum MSE"},
    )


def make_trials_table(data: ReportData) -> ReportTable:
    """Tabulate each tuning trial's settings, and its metric after each round of successive halving."""
    round_count = max(map(len, data.tuning_rounds.values()), default=0)
    round_columns = [f"round {index + 1}" for index in range(round_count)]
    rows = []
    notes = []
    for name, arm in data.manifest.arms.items():
        rounds = data.tuning_rounds.get(name)
        if arm.search is None or not rounds:
            continue
        for trial_index, settings in enumerate(arm.search.trial_values):
            metric_values = [outcomes[trial_index].metric_value for outcomes in rounds if trial_index in outcomes]
            row: dict[str, Any] = {
                "arm": name,
                "trial": trial_index,
                "settings": ", ".join(f"{key}={value}" for key, value in settings.items()),
                **dict(zip(round_columns, metric_values, strict=False)),
                "winner": "yes" if settings == arm.winner else None,
                "note": "diverged" if None in metric_values else None,
            }
            rows.append(row)
        if arm.winner is not None:
            notes.append(f"{name}: {arm.recipe.stop.metric} after each round. {_describe_tuning_cost(rounds)}")
    notes.append("Trials use a seed and validation tables that no run of the study uses.")
    table = pd.DataFrame(rows, columns=["arm", "trial", "settings", *round_columns, "winner", "note"])
    table = table.astype(dict.fromkeys(round_columns, float))
    return ReportTable("Tuning", table, notes, formats=dict.fromkeys(round_columns, ".4f"))


def _describe_tuning_cost(rounds: list[dict[int, TrialOutcome]]) -> str:
    flops_by_trial = {index: outcome.flops for outcomes in rounds for index, outcome in outcomes.items()}
    trial_count = len(flops_by_trial)
    cost_fraction = sum(flops_by_trial.values()) / (trial_count * max(flops_by_trial.values()))
    budget_divisor = 2 ** (len(compute_round_sizes(trial_count)) - 1)
    return (
        f"Rounds train from 1/{budget_divisor} of the budget to all of it, which took {cost_fraction:.0%} of the FLOPs "
        "of training every trial as long as the longest."
    )
