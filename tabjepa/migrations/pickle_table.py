"""The table of the classes that unversioned pickles of estimators name, with each one's changes since.

`import_hook` resolves the former paths, and `pickled_estimators` applies the changes of attributes. A path is
`module:Name`, relative to the package `tabjepa`. This module imports nothing from tabjepa, since every import of the
package loads it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Migration(NamedTuple):
    """How to load the pickled instances of one class.

    Attributes:
        path: The class that loads them, in the module that defines it.
        former_paths: The other paths under which pickles name it.
        renamed: The current name of each attribute, by its former name. This and the next two also apply to subclasses.
        removed: The attributes to drop.
        added: The value of each attribute that some pickles lack.
    """

    path: str
    former_paths: Sequence[str] = ()
    renamed: Mapping[str, str] = {}
    removed: Sequence[str] = ()
    added: Mapping[str, Any] = {}


def _list_paths(modules: Sequence[str], names: Sequence[str]) -> list[str]:
    return [f"{module}:{name}" for module in modules for name in names]


MIGRATIONS = (
    # Estimators
    Migration(
        "estimators.base:InContextEstimator",
        removed=["_folder", "_prior", "_settings"],
        added={"trust_code": False},
    ),
    Migration(
        "estimators.supervised:SupervisedEstimator",
        renamed={"_copies": "_duplicate_index", "_text_features": "_text_pipeline"},
        added={"overview": "auto", "_duplicate_index": None},
    ),
    Migration(
        "estimators.classification:TabJEPAClassifier",
        ["inference.estimators:TabJEPAClassifier", "estimators.predictors:TabJEPAClassifier"],
        added={"class_weight": None},
    ),
    Migration(
        "estimators.regression:TabJEPARegressor",
        ["inference.estimators:TabJEPARegressor", "estimators.predictors:TabJEPARegressor"],
    ),
    Migration(
        "estimators.imputation:TabJEPAImputer",
        ["inference.imputer:TabJEPAImputer", "estimators.imputer:TabJEPAImputer"],
        renamed={"_fill": "_imputer", "_sample": "_context_rows", "_spare": "_fallback_values", "_tamer": "_scaler"},
        removed=["_is_category", "_tamed"],
    ),
    Migration(
        "estimators.feature_encoding:FeatureEncoder",
        ["estimators.features:FeatureEncoder"],
        renamed={"cycles": "date_periods", "level_means": "target_encodings"},
    ),
    Migration("migrations.pickled_classes:UtcFeatureEncoder", ["inference.features:FeatureEncoder"]),
    Migration(
        "estimators.duplicates:DuplicateIndex",
        ["estimators.repeats:Copies"],
        renamed={"agreement": "confidence"},
    ),
    Migration(
        "estimators.text_selection:TextTrial",
        ["inference.text_choice:TextTrial", "estimators.text_choice:TextTrial"],
    ),
    # Inference
    Migration(
        "inference.in_context:EncodedContext",
        renamed={"classes": "class_count", "codes": "column_codes", "mean": "target_mean", "unit": "target_std"},
        removed=["device"],
    ),
    Migration(
        "inference.views:EnsembleBudget",
        ["inference.views:Budget"],
        renamed={"members": "member_count", "rows": "max_rows", "features": "max_features"},
    ),
    Migration("inference.views:View", renamed={"tamer": "scaler"}),
    Migration("inference.ensemble:InContextClassifier"),
    Migration(
        "inference.ensemble:InContextRegressor",
        renamed={"unit_": "target_unit_", "whole_range": "widen_support"},
        added={"widen_support": False},
    ),
    Migration(
        "inference.full_table:FullTableModel",
        renamed={
            "columns": "varying_columns",
            "cuts": "step_features",
            "distances": "metric",
            "is_one_context": "is_single_context",
            "overview": "global_model",
            "read": "context_columns",
            "routings": "routers",
            "say": "network_weight",
            "size": "context_size",
            "tamer": "scaler",
            "with_overview": "uses_global_model",
        },
        removed=["_kept"],
    ),
    Migration(
        "inference.full_table_classifier:FullTableClassifier",
        ["inference.whole_classes:WholeClassifier"],
        renamed={"corrections": "class_corrections", "shares": "class_priors"},
    ),
    Migration(
        "inference.full_table_regressor:FullTableRegressor",
        ["inference.whole_numbers:WholeRegressor"],
        renamed={
            "scale": "target_transform",
            "stretch": "interval_scale",
            "unit": "target_unit",
            "values": "scaled_target",
        },
        added={"interval_scale": None},
    ),
    Migration("inference.step_features:StepFeatures", ["inference.cuts:Cuts"], renamed={"values": "thresholds"}),
    Migration(
        "inference.metric_learning:LearnedMetric",
        ["inference.distances:Distances"],
        renamed={
            "gappy": "has_missing",
            "lengths": "segment_lengths",
            "middles": "missing_positions",
            "ridge": "ridge_penalty",
        },
    ),
    Migration(
        "inference.kernel_regression:GlobalKernelRegressor",
        ["inference.overview:Overview"],
        renamed={
            "centres": "centers",
            "checked_rows": "validation_rows",
            "distances": "metric",
            "mean": "outcome_means",
            "misses": "residuals",
            "ramps": "hinge_segments",
            "slopes": "linear_columns",
            "usual": "additive_term_means",
        },
    ),
    Migration(
        "inference.kernel_regression:GlobalKernelClassifier",
        ["inference.overview:ClassOverview"],
        renamed={"bias": "class_biases", "shape": "log_calibration"},
    ),
    Migration("migrations.pickled_classes:EstimatorTreeRouter", ["inference.routing:Routing"]),
    Migration(
        "inference.regions:RegionRouter",
        renamed={"region_size": "max_region_size", "regions": "row_regions", "size": "context_size"},
    ),
    Migration(
        "inference.target_transform:TargetTransform",
        ["inference.targets:TargetScale"],
        renamed={
            "highest": "upper_bound",
            "is_often_zero": "is_zero_inflated",
            "lowest": "lower_bound",
            "sign": "tail_sign",
            "top": "max_logarithm",
        },
    ),
    Migration("migrations.pickled_classes:StoredColumnwiseImputer", ["inference.fills:ByTarget"]),
    Migration(
        "inference.imputers:ColumnwiseImputer",
        renamed={"fitted": "_column_models", "is_category": "is_categorical"},
    ),
    Migration("inference.imputers:ValueHeadImputer", ["inference.fills:ByCells"]),
    Migration(
        "inference.imputers:LatentImputer",
        ["inference.fills:ByLatents"],
        renamed={"read_outs": "decoders", "rounds": "round_count"},
    ),
    # Tables
    Migration(
        "tables.codecs:NumericCodec",
        ["inference.codecs:Numbers", "tables.codecs:Numbers"],
        renamed={"durations": "is_duration", "spelling": "column_format"},
        added={"column_format": None},
    ),
    Migration(
        "tables.codecs:DatetimeCodec",
        ["inference.codecs:Dates", "tables.codecs:Dates"],
        renamed={"offsets": "utc_offsets", "spelling": "date_format", "zone": "timezone"},
        added={"utc_offsets": ()},
    ),
    Migration(
        "tables.codecs:CategoricalCodec",
        ["inference.codecs:Categories", "tables.codecs:Categories"],
        renamed={"examples": "levels", "other": "unknown_code", "rare_share": "singleton_fraction"},
        removed=["_by_loose_form"],
        added={"singleton_fraction": 0.0},
    ),
    Migration(
        "tables.parsing.column_format:ColumnFormat",
        ["tables.spellings:Spelling"],
        renamed={"is_named": "is_explicit", "kind": "value_type", "style": "notation"},
    ),
    Migration(
        "tables.scaling:RobustLogScaler",
        ["inference.taming:Tamer", "tables.taming:Tamer"],
        renamed={"centre": "half_center_", "highest": "data_max_", "lowest": "data_min_", "spread": "half_scale_"},
    ),
    # Text. Embedders and reducers are also pickled outside an estimator, so their attributes cannot be migrated here.
    Migration("text.pipeline:TextPipeline", ["text.pipelines:TextFeatures"]),
    Migration("text.embedders:PerColumnEmbedder", ["text.embedders:PerColumn"]),
    Migration("text.embedders:GapEmbedder"),
    Migration("text.embedders:NgramEmbedder"),
    Migration("text.pretrained:FastTextEmbedder"),
    Migration("text.pretrained:SentenceEmbedder"),
    Migration("text.reducers:LassoReducer"),
    Migration("text.reducers:PCAReducer"),
    Migration("text.reducers:RidgeReducer"),
    Migration("text.reducers:ShapReducer"),
    Migration("text.reducers:TTestReducer"),
    # Encoded contexts
    Migration("model.context:Context", ["model.blocks:Context"]),
    Migration("model.inputs:Cells"),
    Migration("model.inputs:Scale"),
    Migration("migrations.pickled_classes:AnyFamilyScale", ["model.cells:Scale", "released.cells:Scale"]),
    Migration("model.kernel.inputs:KernelScale"),
    Migration(
        "model.kernel.inputs:KernelCells",
        renamed={"labelled": "labeled_rows", "unexplained": "residual_variance", "unlabelled": "unlabeled_rows"},
    ),
    Migration("model.kernel.basis:Basis", ["model.basis:Basis"], renamed={"ordered": "sorted_values"}),
    Migration(
        "model.kernel.regression:LabeledRows",
        ["model.kernels:Examples", "model.kernel.layers:Examples"],
        renamed={"centre": "basis_mean", "mean": "target_mean", "real": "is_valid", "rows": "indices"},
    ),
    Migration("model.kernel.regression:RidgeSolution", ["model.kernels:Solution", "model.kernel.layers:Solution"]),
    Migration("model.replica.inputs:ReplicaCells"),
    Migration("model.replica.inputs:ReplicaScale"),
    # Networks and settings. A network is built again from its settings and weights, so where one of these classes
    # still exists, its attributes do not matter either.
    Migration(
        "migrations.pickled_classes:StoredModule",
        [
            *_list_paths(["model.network", "released.network"], ["Network"]),
            *_list_paths(["model.network", "model.transformer.network"], ["Encoder", "ValueHead"]),
            *_list_paths(["model.network", "model.predictor", "model.replica.network"], ["Predictor"]),
            *_list_paths(["model.blocks", "model.transformer.blocks"], ["Block", "Stack"]),
            *_list_paths(["model.embedding", "model.transformer.embedding"], ["CellEmbedding", "ColumnEmbedding"]),
            *_list_paths(["model.kernels", "model.kernel.layers"], ["KernelLayer", "KernelStack"]),
            *_list_paths(["model.blend", "model.kernel.blend"], ["Blend"]),
            *_list_paths(["model.layers"], ["LayerNorm", "Linear"]),
            *_list_paths(["model.transformer.network"], ["Transformer"]),
            *_list_paths(["model.kernel.encoder"], ["CellEncoder"]),
            *_list_paths(["model.kernel.network"], ["EncodedKernelNetwork", "KernelNetwork"]),
            *_list_paths(["model.replica.blocks"], ["Block", "ColumnAttention", "RowAttention", "Stack"]),
            *_list_paths(["model.replica.network"], ["Encoder", "Replica"]),
        ],
    ),
    Migration("model.transformer.blocks:Attention", ["model.blocks:Attention"]),
    Migration(
        "migrations.pickled_estimators:StoredSettings",
        [
            "model.settings:ModelSettings",
            "model.transformer.settings:BlockSettings",
            "prior.settings:PriorSettings",
            "prior.settings:Source",
        ],
    ),
    Migration("migrations.pickled_classes:StoredSourceCode", ["parts.code:Code"]),
    Migration("migrations.pickled_classes:StoredRecord", ["model.replica.blocks:Wiring", "storage:Location"]),
    # Stored MLflow models hold no pickle, but name their loader module.
    Migration("tracking.pyfunc:_load_pyfunc", ["service.models:_load_pyfunc"]),
)

# The full path of the replacement of each former path. It is used only where the former name no longer exists.
CURRENT_PATHS = {
    f"tabjepa.{former_path}": f"tabjepa.{migration.path}"
    for migration in MIGRATIONS
    for former_path in migration.former_paths
}
MIGRATIONS_BY_CLASS = {f"tabjepa.{migration.path}": migration for migration in MIGRATIONS}
