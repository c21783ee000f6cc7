"""The classes that load those pickled objects for which a new name is not enough. `pickle_table` maps names to them."""

import weakref
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.tree import _tree
from torch import nn

from tabjepa.components.code import SourceCode
from tabjepa.estimators.feature_encoding import FeatureEncoder, to_level_indices
from tabjepa.inference.regions import RegionRouter, RegionTree
from tabjepa.model.inputs import Scale
from tabjepa.model.kernel.inputs import KernelScale
from tabjepa.tables.codecs import DatetimeCodec, to_epoch_days

TREE_CLASS = _tree.Tree
TREE_ARGUMENT_COUNT_BEFORE_1_10 = 3
# The fields of scikit-learn's array of nodes, in the order of the fields of RegionTree.
NODE_FIELDS = ("left_child", "right_child", "feature", "threshold", "missing_go_to_left")


class StoredModule(nn.Module):
    """Holds the weights and submodules of any part of a network, until the network is built again from its settings."""


class StoredRecord:
    """Accepts the state of a dataclass or a named tuple that is no longer needed after loading."""

    def __new__(cls, *fields: Any) -> Self:
        """Ignore the fields of a named tuple."""
        return super().__new__(cls)


class StoredSourceCode:
    """The files of a custom component. They precede the network, whose classes `pickle` then imports from them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make the files importable."""
        SourceCode(state["files"]).register_in_process()


class StoredColumnwiseImputer:
    """Holds the attributes of a `ColumnwiseImputer`, until the estimator's state is upgraded."""

    def of_categories(self) -> None:
        """Do nothing. `pickle` looks this method up, and the upgrade then takes the imputer that it is bound to."""


class AnyFamilyScale:
    """The single class of all scales in the first release."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Become a `KernelScale` if `state` has a basis, and otherwise a `Scale`."""
        vars(self).update({name: value for name, value in state.items() if value is not None})
        self.__class__ = Scale if state["basis"] is None else KernelScale  # type: ignore[assignment]


class UtcFeatureEncoder(FeatureEncoder):
    """The first release's encoder, which takes a date's periodic features in UTC and unrounded, not in local time.

    The estimator's context was encoded that way, so new rows have to be. Pickling the estimator again stores this
    class's name.
    """

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the features of new rows [rows, features]."""
        blocks = []
        for name, codec in self.codecs.items():
            if isinstance(codec, DatetimeCodec):
                days = to_epoch_days(frame[name], codec.date_format, suppress_warnings=True)
                blocks += [days, *(days % period for period in self.date_periods[name])]
                continue
            values = codec.encode_column(frame[name], suppress_warnings=True)
            blocks.append(values)
            if name in self.target_encodings:
                blocks.append(self.target_encodings[name][to_level_indices(values)])
        return np.column_stack(blocks) if blocks else np.zeros((len(frame), 1))


class StoredTree:
    """Holds the pickled state of a tree of scikit-learn 1.9 or earlier in its attributes."""


class EstimatorTreeRouter:
    """A router that holds a scikit-learn tree.

    scikit-learn 1.10 cannot unpickle a tree of an earlier version, because `Tree` takes one more argument. `pickle`
    looks that class up in scikit-learn's own module, so the name is redirected while this object is loaded.
    """

    _restore_tree_class: weakref.finalize

    def __new__(cls) -> Self:
        """Redirect scikit-learn's `Tree`."""
        router = super().__new__(cls)
        _tree.Tree = _create_tree
        # The finalizer also runs if loading fails before `__setstate__`.
        router._restore_tree_class = weakref.finalize(router, setattr, _tree, "Tree", TREE_CLASS)
        return router

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore scikit-learn's `Tree`, and become a `RegionRouter`."""
        vars(self).pop("_restore_tree_class")()
        vars(self).update(state)
        if state["tree"] is not None:
            nodes = state["tree"].tree_.__getstate__()["nodes"]
            self.tree = RegionTree(*(nodes[field].copy() for field in NODE_FIELDS))
        self.__class__ = RegionRouter  # type: ignore[assignment]


def _create_tree(*arguments: Any) -> Any:
    return StoredTree() if len(arguments) == TREE_ARGUMENT_COUNT_BEFORE_1_10 else TREE_CLASS(*arguments)
