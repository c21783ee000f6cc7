"""The stop rule: when a run ends, and which reason is reported for it.

A run ends at a plateau, which is `stop.patience` consecutive validations without an improvement of `stop.metric` by
more than `stop.min_gain`, or at a limit on its steps, FLOPs or seconds. Every decision is a pure function of the
validation history, so all workers reach the same one, and so does a resumed run. A run that diverges
is ended by the `Trainer` instead.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from tabjepa.training.recipe import StopSettings

# One row of a run's history: "step", "seconds", "flops" and the metrics of the validation at that step.
ValidationMetrics = Mapping[str, float]
StopReason = Literal["plateau", "step_cap", "flop_budget", "time_budget", "collapse", "divergence"]
# A model has collapsed unless its mean squared error is below the mean predictor's by this fraction.
COLLAPSE_MARGIN = 0.02


class PlateauStopper:
    """Decides at each validation whether a run ends.

    It has the interface of `ray.tune.Stopper`, without importing Ray. `Trainer` calls it inside the run, locally and
    in a Tune trial alike, because Tune kills a trial that its driver stops, which would lose the final checkpoint.

    It must see every validation of a run. Seeing one again, as happens after a restart, changes nothing.

    Attributes:
        stop: The stop settings of the runs.
    """

    def __init__(self, stop: StopSettings) -> None:
        """Create a stopper that has seen no validation."""
        self.stop = stop
        self._validations: dict[str, dict[float, ValidationMetrics]] = defaultdict(dict)  # by trial, then by step
        self._current_steps: dict[str, float] = {}

    def __call__(self, trial_id: str, result: ValidationMetrics) -> bool:
        """Record the validation `result` of the run `trial_id`, and return whether the run ends there."""
        self.record_validation(trial_id, result)
        return self.get_stop_reason(trial_id) is not None

    def stop_all(self) -> bool:
        """Return False, since the end of one run never ends the others."""
        return False

    def record_validation(self, trial_id: str, result: ValidationMetrics) -> None:
        """Add `result` to the history of `trial_id`, and make its step the run's current one."""
        self._validations[trial_id][result["step"]] = result
        self._current_steps[trial_id] = result["step"]

    def get_stop_reason(self, trial_id: str) -> StopReason | None:
        """Return why the run `trial_id` ends at its current step, or None if it continues."""
        validations = self._validations[trial_id]
        history = [validations[step] for step in sorted(validations) if step <= self._current_steps[trial_id]]
        return find_stop_reason(history, self.stop)


def find_stop_reason(history: Sequence[ValidationMetrics], stop: StopSettings) -> StopReason | None:
    """Return why a run ends at the last validation of `history`, or None if it continues."""
    if not history:
        return None
    if count_remaining_patience(history, stop) == 0:
        return "plateau"
    return find_reached_limit(history[-1], stop)


def count_remaining_patience(history: Sequence[ValidationMetrics], stop: StopSettings) -> int:
    """Return how many more validations without an improvement would end the run at a plateau.

    The reference value moves only on an improvement above `stop.min_gain`, so smaller ones count once they add up.
    """
    reference_value = math.inf
    validations_since_improvement = 0
    for validation in history:
        if reference_value - validation[stop.metric] > stop.min_gain:
            reference_value = validation[stop.metric]
            validations_since_improvement = 0
        else:
            validations_since_improvement += 1
    return max(0, stop.patience - validations_since_improvement)


def find_reached_limit(validation: ValidationMetrics, stop: StopSettings) -> StopReason | None:
    """Return the limit on steps, FLOPs or seconds that a run has reached at `validation`, or None."""
    if validation["step"] >= stop.last_step:
        return "step_cap"
    if stop.is_flop_budget_spent(validation.get("flops", 0)):
        return "flop_budget"
    if stop.max_seconds is not None and validation["seconds"] >= stop.share * stop.max_seconds:
        return "time_budget"
    return None


def select_periodic_validations[Row: ValidationMetrics](history: Sequence[Row], stop: StopSettings) -> list[Row]:
    """Return `history` without the extra validation of a run that reached a limit between two periodic ones."""
    return [validation for validation in history if validation["step"] % stop.every == 0]


def has_stopped(history: Sequence[ValidationMetrics], stop: StopSettings) -> bool:
    """Return whether a run with `history` has ended under `stop`, whose limits may have been raised since."""
    if not history:
        return False
    periodic_reason = find_stop_reason(select_periodic_validations(history, stop), stop)
    return periodic_reason is not None or find_reached_limit(history[-1], stop) is not None


def classify_stop(reason: StopReason, last_validation: ValidationMetrics, task_prefix: str = "") -> StopReason:
    """Return "collapse" if the final model is no better than the mean predictor, and otherwise `reason`.

    Args:
        reason: What stopped the run.
        last_validation: The run's last validation.
        task_prefix: The prefix of the metrics of the validation task that the run is judged on.
    """
    model_mse = last_validation[f"{task_prefix}value_mse"]
    mean_predictor_mse = last_validation[f"{task_prefix}constant_mse"]
    return "collapse" if model_mse >= (1 - COLLAPSE_MARGIN) * mean_predictor_mse else reason
