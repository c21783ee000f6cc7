"""The recipe: the settings of one arm of a study. Importing this module does not import torch.

The names, order and defaults of the fields feed each run's fingerprint, so they must not change.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from tabjepa.components.spec import ComponentInterface, ComponentSpec
from tabjepa.model.settings import BinSupport, ModelSettings
from tabjepa.prior.settings import PriorSettings
from tabjepa.randomness import Stream
from tabjepa.settings import (
    Ascending,
    NonNegativeFloat,
    NonNegativeInt,
    Number,
    OpenUnitInterval,
    PositiveFloat,
    PositiveInt,
    Seed,
    Settings,
    UnitInterval,
)

BUILT_IN_POLICIES = (
    "cells",
    "columns",
    "rectangles",
    "target",
    "query_cells",
    "query_column",
    "query_columns",
    "query_blocks",
)
BUILT_IN_OPTIMIZERS = ("schedulefree", "adamw", "muon")
# Starts the names of the metrics of the validation task that hides only the target column.
TARGET_COLUMN_PREFIX = "target_column_"
VALUE_METRICS = ("value_mse", "value_loss", f"{TARGET_COLUMN_PREFIX}value_mse", f"{TARGET_COLUMN_PREFIX}value_loss")
TERM_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_-]{0,63}"
# No run reaches this step, since file names have nine digits for a step.
STEP_LIMIT = 10**9
DEFAULT_MICRO_BATCH_CELLS = 65_536
# The GPU memory to allow for that many cells. The paper's `jepa` takes about 10 GB for them in bf16.
DEFAULT_MICRO_BATCH_BYTES = 16e9


class PolicySettings(ComponentSpec):
    """A mask policy, which is called as `mask(rng, missing, **args)`."""

    interface = ComponentInterface(
        "mask policy",
        ("rng", "missing"),
        {name: f"tabjepa.training.mask_policies:mask_{name}" for name in BUILT_IN_POLICIES},
    )


def _parse_policy(value: Any, _handler: object) -> str | PolicySettings:
    """Validate a mask policy. A built-in one without arguments is represented by its name."""
    spec = PolicySettings.model_validate(value)
    return spec if spec.is_custom or spec.args else spec.name


Policy = Annotated[str | PolicySettings, WrapValidator(_parse_policy)]
FractionRange = Annotated[tuple[OpenUnitInterval, OpenUnitInterval], Ascending]


class MaskingSettings(Settings):
    """Which cells are hidden.

    Attributes:
        policies: The mask policies, of which each batch uses a uniformly random one. The built-in ones are `cells`,
            `columns`, `rectangles` and `target`, and from the paper's code `query_cells`, `query_column`,
            `query_columns` and `query_blocks`.
        share: The fraction of cells that `cells`, `columns` and `rectangles` hide.
        warmup_steps: The number of initial steps that use `warmup_policy`. The paper's `jepa` has 4000.
        target_share: The range of the fraction of rows whose target the `target` policy hides.
        warmup_policy: The mask policy of the first `warmup_steps` steps.
        context_share: The range of the fraction of a batch's rows that are context rows. Those are never hidden, and
            determine each column's scale. By default, cells of any row may be hidden.
    """

    policies: Annotated[tuple[Policy, ...], Field(min_length=1)] = ("cells",)
    share: OpenUnitInterval = 0.2
    warmup_steps: NonNegativeInt = 0
    target_share: FractionRange = (0.2, 0.5)
    warmup_policy: Policy = "target"
    context_share: FractionRange | None = None


class TermSettings(ComponentSpec):
    """A loss term, which is called as `loss(batch, **args)`.

    Attributes:
        weight: The term's coefficient in the objective. With 0, the term is only validated.
    """

    interface = ComponentInterface(
        "loss term",
        ("batch",),
        {
            "value": "tabjepa.training.objectives.terms:compute_value_loss",
            "latent": "tabjepa.training.objectives.jepa:LatentLoss",
        },
    )
    weight: NonNegativeFloat = 1.0


def _validate_custom_terms(terms: dict[str, TermSettings]) -> dict[str, TermSettings]:
    """Check that each term is custom and has a valid name, and sort them by name."""
    for name, term in terms.items():
        if not re.fullmatch(TERM_NAME_PATTERN, name) or name.startswith(("train_", TARGET_COLUMN_PREFIX)):
            raise ValueError(
                f"{name!r} becomes part of a metric's name, so use letters, digits, - and _, and do not start it with "
                f"train_ or {TARGET_COLUMN_PREFIX}"
            )
        if f"{name}_weight" in ObjectiveSettings.model_fields or not term.is_custom:
            raise ValueError(f"{name}: a built-in loss is set by its weight, such as objective.value_weight")
    return dict(sorted(terms.items()))


class ObjectiveSettings(Settings):
    """The weighted sum of losses that training minimizes.

    Attributes:
        value_weight: The weight of the value loss (equation 1 of the paper).
        latent_weight: The weight of the latent loss (equation 2). The paper's `jepa` has 1.
        kernel_weight: The weight of the kernel layers' loss, if the model has such layers.
        latent_target: What the predictor predicts. `difference` is the target encoder's embedding of the full table
            minus its embedding of the masked table, and `full` is the former alone.
        ema_decay: The decay of the moving average that the target encoder's weights follow.
        terms: Custom loss terms, by name.
    """

    value_weight: NonNegativeFloat = 1.0
    latent_weight: NonNegativeFloat = 0.0
    kernel_weight: NonNegativeFloat = 1.0
    latent_target: Literal["difference", "full"] = "difference"
    ema_decay: UnitInterval = 0.996
    terms: Annotated[dict[str, TermSettings], AfterValidator(_validate_custom_terms)] = Field(default={})

    def __hash__(self) -> int:
        """Hash the JSON form, since `terms` is not hashable."""
        return hash(self.model_dump_json())

    def get_loss_weight(self, loss_name: str) -> float:
        """Return the weight of one of a network's `loss_names`: the field NAME_weight, or 1 if there is none."""
        return float(getattr(self, f"{loss_name}_weight", 1.0))

    @model_validator(mode="after")
    def _validate_nonzero_weight(self) -> Self:
        if not (self.value_weight or self.latent_weight or any(term.weight for term in self.terms.values())):
            raise ValueError("value_weight and latent_weight are both 0")
        return self


class OptimizerSettings(ComponentSpec):
    """The optimizer, and the schedule of its learning rate.

    Attributes:
        name: `schedulefree` (schedule-free AdamW), `adamw`, `muon` (Muon for the matrices of hidden layers and AdamW
            for the rest, at one learning rate), or a custom optimizer.
        learning_rate: The learning rate between the warm-up and the decay.
        betas: Adam's two decay rates. A custom optimizer does not receive them.
        weight_decay: The weight decay. A custom optimizer does not receive it.
        warmup_steps: The number of steps over which the learning rate rises linearly.
        decay: How the learning rate falls from the end of the warm-up: `none`, `cosine` or `linear`.
        decay_steps: The step at which the decay ends. By default, it ends at `stop.max_steps` or `stop.max_flops`.
        final_share: The fraction of `learning_rate` that is left when the decay ends.
        clip_norm: The norm to which the gradient is clipped. null turns clipping off.
    """

    interface = ComponentInterface(
        "optimizer",
        ("parameters", "learning_rate"),
        {name: f"tabjepa.training.optimizers.builders:build_{name}" for name in BUILT_IN_OPTIMIZERS},
    )
    name: str = "schedulefree"
    learning_rate: PositiveFloat = 5e-4
    betas: tuple[OpenUnitInterval, OpenUnitInterval] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "cosine", "linear"] = "none"
    decay_steps: PositiveInt | None = None
    final_share: UnitInterval = 0.0
    clip_norm: PositiveFloat | None = 1.0


class StopSettings(Settings):
    """When a run ends. `tabjepa.training.early_stopping` applies these settings.

    Attributes:
        max_steps: The maximum number of steps.
        max_seconds: A budget of training time, which is checked at each validation. The step at which it ends a run
            is not reproducible.
        max_flops: A budget of floating-point operations.
        share: The fraction of each of those three limits at which to stop. Tuning raises it from round to round.
        every: The number of steps between validations.
        patience: The number of consecutive validations without an improvement that end the run at a plateau.
        min_gain: A decrease of `metric` is an improvement only if it exceeds this.
        metric: The validation metric that decides the plateau and the best checkpoint: `value_mse`, `value_loss`,
            either with the prefix `target_column_`, or a term's `NAME_loss`. For an arm that hides only the target,
            a study's default is `target_column_value_mse`.
    """

    max_steps: Annotated[PositiveInt, Field(lt=STEP_LIMIT)] = 1_000_000
    max_seconds: PositiveFloat | None = None
    max_flops: PositiveFloat | None = None
    share: Annotated[Number, Field(gt=0, le=1)] = 1.0
    every: PositiveInt = 250
    patience: PositiveInt = 80
    min_gain: NonNegativeFloat = 0.002
    metric: str = "value_mse"

    @property
    def last_step(self) -> int:
        """The step at which the run ends, unless something else ends it earlier."""
        return max(1, round(self.share * self.max_steps))

    @property
    def task_prefix(self) -> str:
        """The prefix of the metrics of the validation task that the run is judged on."""
        return TARGET_COLUMN_PREFIX if self.metric.startswith(TARGET_COLUMN_PREFIX) else ""

    def is_flop_budget_spent(self, flops: float) -> bool:
        """Return whether a run that has used `flops` floating-point operations has reached its budget."""
        return self.max_flops is not None and flops >= self.share * self.max_flops


class ValidationSettings(Settings):
    """The held-out tables and their masks.

    Attributes:
        batches: The number of held-out batches.
        seed: The seed of their tables and masks.
        prior: The prior of the held-out tables, which a study file writes as changes to its common `prior`. A study's
            default is its first arm's prior, and null selects each arm's own.
        support: The number of standard deviations at which true and predicted values are clamped. A study's default
            is its first arm's `model.support`, and null selects each arm's own.
        masking: The held-out masks. The batches use its policies in turn, and its warm-up is ignored.
        per_seed: Whether to add the run's seed to `seed`, as the paper's code does.
        rank_cells: Compute effective ranks on a centered sample of this many cells, as the paper's code does. By
            default they cover all hidden cells, without centering.
    """

    batches: Annotated[PositiveInt, Field(le=1_024)] = 8
    seed: Seed = 0
    prior: PriorSettings | None = None
    support: BinSupport | None = None
    masking: MaskingSettings = MaskingSettings()
    per_seed: bool = False
    rank_cells: Annotated[PositiveInt, Field(ge=2)] | None = None

    def make_stream(self, run_seed: int) -> Stream:
        """Return the stream of held-out batches of a run with the seed `run_seed`."""
        seed = self.seed + run_seed if self.per_seed else self.seed
        return Stream(seed, held_out=True)


class ProbeSettings(Settings):
    """A trained network to freeze, so that only a new value head is trained.

    Attributes:
        arm: An earlier arm of the study, whose run with the same seed provides the network.
        checkpoint: A checkpoint that provides the network, instead of an arm.
        sha256: The digest of that checkpoint's weights, which is filled in when the study is loaded.
        trust_code: Whether that checkpoint may run its custom code.
    """

    arm: str | None = None
    checkpoint: str | None = None
    sha256: str | None = None
    trust_code: bool = False

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.arm and self.checkpoint:
            raise ValueError("names both an arm and a checkpoint")
        return self

    @property
    def is_set(self) -> bool:
        """Whether an arm or a checkpoint is named."""
        return bool(self.arm or self.checkpoint)


class StageSettings(ProbeSettings):
    """A trained network from which a later stage starts. Unlike in a probe, all its weights are trained.

    Attributes:
        earlier: The number of stages before this one, which is filled in when the study is loaded.
    """

    earlier: NonNegativeInt = 0


class CheckpointSettings(Settings):
    """How often a run's state is saved.

    Attributes:
        resume_every: The number of steps between resume states. The default is `stop.every`.
        resume_keep: The number of resume states to keep. If the latest is corrupt, the run uses an earlier one.
        snapshot_every: The number of steps between checkpoints that are kept.
        score_every: The number of steps between checkpoints that are kept and scored.
    """

    resume_every: PositiveInt | None = None
    resume_keep: Annotated[PositiveInt, Field(ge=2)] = 2
    snapshot_every: PositiveInt = 5_000
    score_every: PositiveInt = 20_000


class ComputeSettings(Settings):
    """How a run uses its hardware.

    Attributes:
        device: `cuda`, `cpu`, or `auto` for a GPU if the cluster has a usable one.
        threads: The number of CPUs for each worker.
        gpu_share: The fraction of a GPU's memory that a run takes, so that several runs share one. A value below 1
            requires a single worker.
        micro_batch_cells: Gradients are accumulated over groups of tables with at most this many cells, or over single
            tables. `auto` is 65,536 for each 16 GB of the run's GPU memory.
        recompute: Whether to save memory by recomputing each block's activations in the backward pass.
        compile: `auto` takes the tuned path on a GPU. `true` also compiles other blocks, on any device. `false`
            compiles nothing.
        prefetch: The number of batches to request ahead. With a slow prior, make it at least the number of prior
            actors for each run.
    """

    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[PositiveInt, Field(le=256)] = 1
    gpu_share: Annotated[Number, Field(ge=1 / 32, le=1)] = 1.0
    micro_batch_cells: PositiveInt | Literal["auto"] = DEFAULT_MICRO_BATCH_CELLS
    recompute: bool = False
    compile: bool | Literal["auto"] = "auto"
    prefetch: Annotated[PositiveInt, Field(le=256)] = 8

    @property
    def runs_per_gpu(self) -> int:
        """The number of runs that fit on one GPU."""
        return int(1 / self.gpu_share + 1e-9)  # the quotient may be rounded to just below an integer

    def resolve_micro_batch_cells(self, gpu_bytes: float = 0) -> int:
        """Return `micro_batch_cells` as a number, for a GPU with `gpu_bytes` of memory in all, or 0 for a CPU."""
        if self.micro_batch_cells != "auto":
            return self.micro_batch_cells
        return DEFAULT_MICRO_BATCH_CELLS * max(1, int(gpu_bytes * self.gpu_share / DEFAULT_MICRO_BATCH_BYTES))


class Recipe(Settings):
    """All that determines a run, apart from its seed.

    The defaults are the paper's `ds`, except for `prior.name` and `model.class_labels`.

    Attributes:
        prior: The training tables.
        model: The network.
        masking: Which cells are hidden.
        objective: The losses.
        optimizer: The optimizer and its schedule.
        stop: When the run ends.
        validation: The held-out tables.
        probe: Train only a new head, on the frozen network of an earlier arm or of a checkpoint.
        init_from: Start from the weights of an earlier arm or of a checkpoint. `init_from: NAME` is short for either.
        precision: `fp32`, `bf16`, or `auto` for bf16 where the hardware supports it.
        init_seed_offset: Is added to the seed for the initial weights only, so the tables stay the same.
        checkpoints: How often the run's state is saved.
        compute: How the run uses its hardware.
    """

    prior: PriorSettings = PriorSettings()
    model: ModelSettings = ModelSettings()
    masking: MaskingSettings = MaskingSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    stop: StopSettings = StopSettings()
    validation: ValidationSettings = ValidationSettings()
    probe: ProbeSettings = ProbeSettings()
    init_from: StageSettings = StageSettings()
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    init_seed_offset: Seed = 0
    checkpoints: CheckpointSettings = CheckpointSettings()
    compute: ComputeSettings = ComputeSettings()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.objective.latent_weight and not self.model.predictor_layers:
            raise ValueError("objective.latent_weight needs a predictor; set model.predictor_layers")
        for key, prior in (("prior", self.prior), ("validation.prior", self.validation_prior)):
            if prior.max_classes > self.model.max_classes:
                raise ValueError(
                    f"{key}.max_classes ({prior.max_classes}) exceeds model.max_classes ({self.model.max_classes})"
                )
        metrics = dict.fromkeys([*VALUE_METRICS, *(f"{name}_loss" for name in self.loss_terms)])
        if self.stop.metric not in metrics:
            raise ValueError(f"stop.metric is {self.stop.metric!r}, but should be one of {', '.join(metrics)}")
        return self

    @property
    def initial_weights(self) -> ProbeSettings:
        """Whichever of `probe` and `init_from` names the trained network to start from, if either does."""
        return self.probe if self.probe.is_set else self.init_from

    @property
    def schedule_limits(self) -> set[str]:
        """The keys of `stop` that determine not only when the run ends, but also its learning rate."""
        decays_until_stop = self.optimizer.decay != "none" and self.optimizer.decay_steps is None
        return {"max_steps", "max_flops"} if decays_until_stop else set()

    @property
    def validation_prior(self) -> PriorSettings:
        """The prior of the held-out tables."""
        return self.validation.prior or self.prior

    @property
    def validation_support(self) -> float:
        """The number of standard deviations at which the validation clamps values."""
        return self.validation.support or self.model.support

    @property
    def all_priors(self) -> tuple[PriorSettings, PriorSettings]:
        """The priors of the training tables and of the held-out tables."""
        return self.prior, self.validation_prior

    @property
    def loss_terms(self) -> dict[str, TermSettings]:
        """The built-in loss terms, followed by the custom ones, by name."""
        objective = self.objective
        terms = {"value": TermSettings(name="value", weight=objective.value_weight)}
        if self.model.predictor_layers:
            args: dict[str, Any] = {
                "target_type": objective.latent_target,
                "ema_decay": objective.ema_decay,
                "rank_cells": self.validation.rank_cells,
            }
            terms["latent"] = TermSettings(name="latent", weight=objective.latent_weight, args=args)
        return terms | objective.terms

    def make_stream(self, seed: int) -> Stream:
        """Return a run's stream of training batches. A later stage does not see the tables of an earlier one again."""
        return Stream(seed, stage=self.init_from.earlier)
