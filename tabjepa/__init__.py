"""Pretrain tabular foundation models, compare training recipes, and use checkpoints as scikit-learn estimators.

Exports are imported on first use, so that the command line starts quickly and prediction needs neither Ray nor MLflow.
"""

import importlib
from typing import Any

from tabjepa.migrations.import_hook import install_import_hook
from tabjepa.model.resolvers import register_checkpoint_resolver
from tabjepa.tracking import MLFLOW_URI_PREFIXES, resolve_mlflow_uri

__version__ = "0.1.0"

_MODULES_BY_EXPORT = {
    "InputError": "tabjepa.errors",
    "RunError": "tabjepa.errors",
    "Study": "tabjepa.study.specification",
    "StudyResults": "tabjepa.api.results",
    "TabJEPAClassifier": "tabjepa.estimators.classification",
    "TabJEPAError": "tabjepa.errors",
    "TabJEPAImputer": "tabjepa.estimators.imputation",
    "TabJEPARegressor": "tabjepa.estimators.regression",
    "TableNetwork": "tabjepa.model.interface",
    "load_checkpoint": "tabjepa.model.checkpoint",
    "load_results": "tabjepa.api.results",
    "load_study": "tabjepa.api.studies",
    "run_study": "tabjepa.api.studies",
}
__all__ = list(_MODULES_BY_EXPORT)

install_import_hook()
register_checkpoint_resolver(MLFLOW_URI_PREFIXES, resolve_mlflow_uri)


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'tabjepa' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
