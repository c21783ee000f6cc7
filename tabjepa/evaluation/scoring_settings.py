"""The study keys `scoring` and `contrast`."""

import hashlib
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WrapValidator, field_validator, model_validator

from tabjepa.components.references import REFERENCE_PATTERN, is_installed, split_references
from tabjepa.components.spec import ComponentInterface, ComponentSpec
from tabjepa.errors import InputError
from tabjepa.model.checkpoint_config import read_checkpoint_config
from tabjepa.settings import Integer, PositiveInt, Settings

ProtocolName = Literal["paper", "fair", "replica", "tabarena"]

SKLEARN_BASELINES = ("linear", "histgb")
BUILT_IN_BASELINES = (*SKLEARN_BASELINES, "catboost")
MAX_TABARENA_FOLD_COUNT = 30
MAX_BASELINE_NAME_LENGTH = 160  # The name is also that of a file.
# The import path of a classifier or a regressor, or one of each.
IMPORT_PATHS_PATTERN = r"[A-Za-z_][\w.]*:[A-Za-z_]\w*(,[A-Za-z_][\w.]*:[A-Za-z_]\w*)?"


def is_checkpoint(name: str) -> bool:
    """Return whether a model's name is neither a built-in baseline nor a reference to code."""
    return name not in BUILT_IN_BASELINES and not re.fullmatch(f"{REFERENCE_PATTERN}(,{REFERENCE_PATTERN})?", name)


class Baseline(ComponentSpec):
    """A model that a study scores for reference, beside its arms.

    Attributes:
        name: `linear` (logistic or ridge regression), `histgb` (scikit-learn's histogram gradient boosting),
            `catboost`, a checkpoint, or `FILE.py:OBJECT` or `package.module:OBJECT`. The object is a scikit-learn
            estimator class, or a function that returns an estimator and may take `task`. A comma joins a classifier
            and a regressor.
        args: Keyword arguments for the estimator. A checkpoint takes none.
        sha256: The digest of the custom code or of the checkpoint's weights. It is filled in when the study is loaded.
        label: The name to show in reports.
        trust_code: Whether a checkpoint may run the custom code that it contains.

    """

    interface = ComponentInterface(
        "baseline", (), {name: f"tabjepa.evaluation.baselines:make_{name}" for name in BUILT_IN_BASELINES}
    )
    label: Annotated[str, Field(pattern=r"^\w[\w .=,()-]{0,63}$")] | None = None
    trust_code: bool = False

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        """Accept any name, since it may be the address of a checkpoint."""
        return name

    @model_validator(mode="after")
    def _validate_checkpoint_args(self) -> Self:
        if is_checkpoint(self.name) and self.args:
            raise ValueError("a checkpoint takes no args")
        return self

    def resolve_source(self) -> Self:
        """Return a copy with the digest of the checkpoint's weights, or of the custom code."""
        if not is_checkpoint(self.name):
            return super().resolve_source()
        try:
            return self.with_digest(read_checkpoint_config(self.name).weights_sha256)
        except InputError as error:
            choices = ", ".join(map(repr, (*BUILT_IN_BASELINES, "FILE.py:Estimator", "package.module:Estimator")))
            raise InputError(f"should be {choices} or a checkpoint ({error})") from None

    @classmethod
    def _compute_library_digest(cls, package: str) -> None:
        """Record no digest for an installed estimator, so that upgrading its library does not invalidate a study."""

    @property
    def is_custom(self) -> bool:
        """Whether `name` refers to code that is not built in. A checkpoint's address may also contain a colon."""
        return super().is_custom and not is_checkpoint(self.name)

    @property
    def estimator_specs(self) -> list[Self]:
        """One baseline for each of the comma-separated references in `name`."""
        return [self.model_copy(update={"name": reference}) for reference in split_references(self.name)]

    @property
    def digest(self) -> str:
        """The SHA-256 of the fields that affect the scores."""
        return hashlib.sha256(self.model_dump_json(exclude={"label", "trust_code"}).encode()).hexdigest()

    def __str__(self) -> str:
        """Return the name that identifies this baseline in reports and in file names."""
        if self.label:
            return self.label
        name = self.name
        if self.is_custom:  # Resolving drops a file's directory, which must not change the name.
            name = ",".join(reference.rpartition("/")[2] for reference in split_references(name))
        if self.args:
            arguments = ", ".join(f"{key}={value}" for key, value in self.args.items())
            name = f"{name}({arguments})"
        return re.sub(r"[^\w .:=,()-]", "_", name)[:MAX_BASELINE_NAME_LENGTH]


def _parse_baseline(value: Any, _: object) -> str | Baseline:
    """Validate a baseline, and reduce it to its name if that identifies it completely."""
    baseline = Baseline.model_validate(value)
    if baseline.args or baseline.sha256 or baseline.label or is_checkpoint(baseline.name):
        return baseline
    needs_digest = baseline.is_custom and not all(map(is_installed, split_references(baseline.name)))
    return baseline if needs_digest else baseline.name


def _validate_unique_baseline_names(baselines: tuple[str | Baseline, ...]) -> tuple[str | Baseline, ...]:
    distinct_baselines = tuple(dict.fromkeys(baselines))
    if len({str(baseline) for baseline in distinct_baselines}) < len(distinct_baselines):
        raise ValueError("two baselines would have the same name; give one a label")
    return distinct_baselines


class ProtocolSettings(Settings):
    """How a dataset is split and scored.

    Attributes:
        protocol: `paper` follows section 4.1 of the paper: features are selected on the whole dataset, including test
            labels, and baselines are fitted on the whole training half. `fair` selects features on the training rows,
            and gives every model the same rows. `replica` is `paper` with the encoding and splits of the authors' code.
            `tabarena` is repeated 3-fold cross-validation on whole datasets, and ignores the three size limits.
        rows: The maximum number of context rows. Scoring time grows with its square.
        features: The maximum number of features, which an F-test selects.
        test_rows: The maximum number of test rows per split.
        splits: The number of random train-test splits that are averaged. Under `tabarena` it is the maximum number of
            folds, and defaults to all of them.

    """

    protocol: ProtocolName = "paper"
    rows: Annotated[Integer, Field(ge=2, le=16_384)] = 1024
    features: Annotated[PositiveInt, Field(le=512)] = 64
    test_rows: Annotated[Integer, Field(ge=2)] = 512
    splits: Annotated[PositiveInt, Field(le=100)] = 3

    @model_validator(mode="before")
    @classmethod
    def _default_to_all_folds(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("protocol") == "tabarena":
            return {"splits": MAX_TABARENA_FOLD_COUNT} | values
        return values

    @property
    def limits(self) -> str:
        """The limits as a scores file records them. Stored scores are matched by this text, so it must not change."""
        if self.protocol == "tabarena":
            return f"whole tables, up to {self.splits} fold(s)"
        return f"{self.rows} rows, {self.features} features, {self.test_rows} test rows, {self.splits} split(s)"


class ScoringSettings(ProtocolSettings):
    """How a study scores its checkpoints on real datasets.

    Attributes:
        suite: `builtin` (five datasets that scikit-learn bundles), `paper` (the paper's 147 OpenML datasets),
            `tabarena` (TabArena's 51), `openml:ID,ID`, `openml-suite:ID`, or a directory with an `index.csv`,
            which every node must be able to read.
        baselines: The models that are scored for reference. Each is a name, or a mapping with the keys of `Baseline`.

    """

    suite: str = "builtin"
    baselines: Annotated[
        tuple[Annotated[str | Baseline, WrapValidator(_parse_baseline)], ...],
        AfterValidator(_validate_unique_baseline_names),
    ] = SKLEARN_BASELINES


class Contrast(Settings):
    """A comparison of two arms. A study's `contrast` is its primary one, which is exempt from Holm's correction.

    Attributes:
        a: The first arm. Differences are reported as `a` minus `b`.
        b: The reference arm.
        metric: The metric to compare. `score` is accuracy or R², over the datasets of both tasks.

    """

    a: str
    b: str
    metric: Literal["score", "accuracy", "r2", "auroc", "log_loss", "calibration_error"] = "score"

    @model_validator(mode="after")
    def _validate_distinct_arms(self) -> Self:
        if self.a == self.b:
            raise ValueError(f"a and b are both {self.a}")
        return self
