"""The `prior` section of a recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tabjepa.components.spec import ComponentInterface, ComponentSpec, Resource
from tabjepa.prior import real_tables
from tabjepa.settings import Ascending, Integer, Number, OpenUnitInterval, PositiveInt, UnitInterval

DEFAULT_PRIOR = "scm"
REAL_TABLES_PRIOR = "tables"
TABICL_PRIORS = ("graph", "mixed")
# Increment a version whenever the prior's tables change, so that caches and unfinished runs never mix two streams.
LATEST_VERSIONS: dict[str, int] = {"scm": 2, "graph": 1, "mixed": 1}

RowCount = Annotated[Integer, Field(ge=16, le=65_536)]
FeatureCount = Annotated[Integer, Field(ge=1, le=2_000)]


class PriorSpec(ComponentSpec):
    """One generator of tables.

    Attributes:
        name: `scm`, `hard`, `graph`, `mixed`, `tables` or a custom prior.
        version: The version of the prior's tables: 1 or 2 for `scm`, and 1 for the others. It defaults to the latest.
            To continue a study that began on an older version, name that version.
        weight: The relative probability that a table comes from this prior, among those of `prior.mix`.
        folder: For `tables`, the directory of table files, relative to the study file.
        target: For `tables`, the target column, unless the directory's `index.csv` names one. By default each episode
            draws one.
    """

    interface = ComponentInterface(
        "prior",
        ("rng", "rows", "features", "classes"),
        {
            "scm": "tabjepa.prior.scm:sample_table",
            "hard": "tabjepa.prior.hard:sample_table",
            "graph": "tabjepa.prior.tabicl:sample_graph_table",
            "mixed": "tabjepa.prior.tabicl:sample_mixed_table",
            REAL_TABLES_PRIOR: "tabjepa.prior.real_tables:sample_episode",
        },
    )
    # The names, order and defaults of the fields here and in `PriorSettings` are part of stored digests.
    name: str
    version: PositiveInt = 1
    weight: Annotated[Number, Field(gt=0)] = 1.0
    folder: str | None = None
    target: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_latest_version(cls, values: Any) -> Any:
        if isinstance(values, str) and cls is PriorSpec:
            values = {"name": values}
        if not isinstance(values, dict):
            return values
        return {"version": LATEST_VERSIONS.get(str(values.get("name", DEFAULT_PRIOR)), 1), **values}

    @model_validator(mode="after")
    def _validate_version(self) -> Self:
        latest_version = LATEST_VERSIONS.get(self.name, 1)
        if self.version > latest_version:
            raise ValueError(f"version is {self.version}, but the latest version of {self.name} is {latest_version}")
        return self

    @model_validator(mode="after")
    def _validate_table_directory(self) -> Self:
        if self.name == REAL_TABLES_PRIOR and self.folder is None and self.sha256 is None:
            raise ValueError(f"the prior {REAL_TABLES_PRIOR} needs `folder`, a directory of table files")
        if self.name != REAL_TABLES_PRIOR and (self.folder or self.target):
            raise ValueError(f"folder and target are for the prior {REAL_TABLES_PRIOR}, not {self.name}")
        return self

    def resolve_source(self) -> Self:
        """Read the real tables or the custom source. The digest then identifies real tables, so `folder` is dropped."""
        if self.folder is None or self.name != REAL_TABLES_PRIOR:
            return super().resolve_source()
        from tabjepa.prior.real_table_files import register_table_directory  # imports pandas, which is slow

        sha256 = register_table_directory(Path(self.folder).expanduser(), self.target)
        return self.model_copy(update={"sha256": sha256, "folder": None})

    def get_resource(self) -> Resource | None:
        """Return the custom source, or the location of the real tables, which are too large to send."""
        if self.name == REAL_TABLES_PRIOR and self.sha256 is not None:
            return real_tables.get_published_tables(self.sha256)
        return super().get_resource()


class PriorSettings(PriorSpec):
    """The priors of a recipe, and the size, task and missing cells of its batches.

    Attributes:
        mix: Other priors to draw tables from, each in proportion to its `weight`.
        batch_size: The number of tables per step, over all workers.
        rows: The range of a batch's number of rows, within 16 to 65,536.
        row_multiple: Row counts are multiples of this. Fewer shapes are faster in bf16 on a CPU.
        features: The range of a batch's number of features, within 1 to 2,000.
        shapes: `uniform` draws the row count and then the feature count. `log_uniform` does so with more small
            tables. `features_first`, as in the paper's code, draws the feature count and then a log-uniform row count.
        max_cells: The maximum of rows times (features + 1) in one table, at most 4,194,304.
        classification_share: The fraction of batches that are classification tasks.
        max_classes: The maximum number of classes.
        missing_share: The fraction of tables that have missing feature cells.
        max_missing_rate: The maximum rate of missing cells in a column of such a table.
        missing_rates: Whether each feature has its own rate (`per_column`), or all share one (`per_table`).
        shuffle_columns: Whether the target is moved to a random position, and becomes a column of plain values.
        reuse: The number of batches that each generated table serves, each with a random subset of its rows and
            features. It is at most 64.
    """

    name: str = DEFAULT_PRIOR
    mix: Annotated[tuple[PriorSpec, ...], Field(max_length=64)] = ()
    batch_size: Annotated[PositiveInt, Field(le=4_096)] = 8
    rows: Annotated[tuple[RowCount, RowCount], Ascending] = (128, 1024)
    row_multiple: PositiveInt = 1
    features: Annotated[tuple[FeatureCount, FeatureCount], Ascending] = (2, 100)
    shapes: Literal["uniform", "log_uniform", "features_first"] = "uniform"
    max_cells: Annotated[PositiveInt, Field(le=2**22)] = 65_536
    classification_share: UnitInterval = 0.7
    max_classes: Annotated[Integer, Field(ge=2, le=256)] = 10
    missing_share: UnitInterval = 0.3
    max_missing_rate: OpenUnitInterval = 0.3
    missing_rates: Literal["per_column", "per_table"] = "per_column"
    shuffle_columns: bool = False
    reuse: Annotated[PositiveInt, Field(le=64)] = 1

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if any(bound % self.row_multiple for bound in self.rows):
            raise ValueError(f"rows {list(self.rows)} are not multiples of row_multiple ({self.row_multiple})")
        # The maximum of the size that is drawn first has to fit with the minimum of the other.
        is_features_first = self.shapes == "features_first"
        row_count = min(self.rows) if is_features_first else max(self.rows)
        feature_count = max(self.features) if is_features_first else min(self.features)
        cell_count = row_count * (feature_count + 1)
        if cell_count > self.max_cells:
            raise ValueError(
                f"max_cells is {self.max_cells}, but {row_count} rows of {feature_count} features and a target need "
                f"{cell_count}"
            )
        return self

    def __hash__(self) -> int:
        """Hash this prior and those of `mix`."""
        return hash((super().__hash__(), self.mix))

    @property
    def sources(self) -> tuple[PriorSpec, ...]:
        """This prior, followed by those of `mix`."""
        return self, *self.mix

    @property
    def is_slow(self) -> bool:
        """Whether it may need dedicated cores to keep up with a trainer, as TabICL's priors do and custom ones may."""
        return self.needs_tabicl or any(source.is_custom for source in self.sources)

    @property
    def needs_tabicl(self) -> bool:
        """Whether any of its priors imports the `tabicl` package."""
        return any(source.name in TABICL_PRIORS for source in self.sources)
