"""Classification on a table of any length."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from tabjepa.inference.ensemble import InContextClassifier
from tabjepa.inference.full_table import FullTableModel
from tabjepa.inference.kernel_regression import GlobalKernelClassifier
from tabjepa.inference.row_sampling import RowSampler
from tabjepa.inference.views import EnsembleBudget
from tabjepa.model.interface import TableNetwork

# Each group of classes costs a forward pass over a region's context. Rarer classes are left to the global model.
MAX_CLASS_GROUPS = 3
MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class LocalClassifier:
    """The classifier of one context, which may lack some of the table's classes.

    Attributes:
        classifier: The ensemble that has encoded the context.
        max_probabilities: The upper bound on the probability of each class, if `classifier` lacks it [classes].
    """

    classifier: InContextClassifier
    max_probabilities: np.ndarray

    @property
    def members_(self) -> list[Any]:
        """Each view of the context, paired with its encoding."""
        return self.classifier.members_

    @property
    def context_bytes(self) -> int:
        """The memory that the encoded context holds."""
        return self.classifier.context_bytes

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return each row's embedding [rows, width]."""
        return self.classifier.embed(features)

    def predict_log_proba(self, features: np.ndarray, fallback_probabilities: np.ndarray) -> np.ndarray:
        """Return the log-probabilities [rows, classes]. A class that the context lacks gets its bounded fallback."""
        known_classes = self.classifier.classes_
        probabilities = np.minimum(fallback_probabilities, self.max_probabilities)
        probabilities[:, known_classes] = 0
        remainder = 1 - probabilities.sum(axis=1, keepdims=True)
        known_probabilities = self.classifier.predict_proba(features) if len(known_classes) > 1 else 1
        probabilities[:, known_classes] = remainder * known_probabilities
        return np.log(probabilities.clip(min=MIN_PROBABILITY))


class FullTableClassifier(FullTableModel[LocalClassifier]):
    """Blends the network's and the global model's class probabilities by a weighted geometric mean.

    Attributes:
        classes_: The sorted labels.
        class_priors: The frequency of each class in a sample of rows [classes].
        class_corrections: The factors [classes] that turn the odds in a sample into those that the weights imply.
    """

    is_classification = True

    def fit(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Self:
        """Fit on `features` [rows, columns], in which NaN is missing, `labels` [rows] and positive `weights` [rows]."""
        self.classes_, class_ids = np.unique(labels, return_inverse=True)
        self.target = class_ids.astype(np.int16)
        sampler = RowSampler.from_weights(weights, class_ids, self.budget.max_rows or len(class_ids))
        row_weights = sampler.inclusion_probabilities
        router_rows = self._fit_features(features, sampler, self._get_one_hot_classes)
        self.class_corrections = sampler.class_corrections
        self.class_priors = np.bincount(class_ids, row_weights) / row_weights.sum()

        self.uses_global_model &= len(self.classes_) > 1
        metric = None
        if self.uses_global_model or self.is_routed:
            metric = self._fit_metric(self._get_one_hot_classes(self.sample))
            if self.uses_global_model:
                self.global_model = GlobalKernelClassifier(metric, self.features, class_ids, row_weights, self.sample)
        self._fit_routers(router_rows, metric)
        return self

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        """Return the class probabilities [rows, classes], in the order of `classes_`."""
        features = self._transform_features(features)
        if self.uses_global_model:
            global_logits = self.global_model.predict_log_proba(features)
        else:
            global_logits = np.tile(np.log(self.class_priors), (len(features), 1))

        def predict_region(model: LocalClassifier, region_features: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return model.predict_log_proba(region_features, np.exp(global_logits[rows]))

        network_logits = self._average_over_routers(features, predict_region)
        logits = self.network_weight * network_logits + (1 - self.network_weight) * global_logits
        return special.softmax(logits + np.log(self.class_corrections), axis=1)

    def _get_one_hot_classes(self, rows: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes_))[self.target[rows]]

    def _fit_local_model(self, network: TableNetwork, budget: EnsembleBudget, rows: np.ndarray) -> LocalClassifier:
        class_counts = np.bincount(self.target[rows], minlength=len(self.classes_))
        # Laplace's rule of succession bounds the probability of a class that is absent from the context.
        max_probabilities = np.where(class_counts > 0, 1, 1 / (len(rows) + len(class_counts)))
        if self.uses_global_model and self.is_routed:
            max_class_count = MAX_CLASS_GROUPS * (network.settings.max_classes - 1)
            frequent_classes = np.argsort(-class_counts, kind="stable")[:max_class_count]
            rows = rows[np.isin(self.target[rows], frequent_classes)]
        features = self.features[np.ix_(rows, self.context_columns)]
        classifier = InContextClassifier(network, budget).fit(features, self.target[rows])
        return LocalClassifier(classifier, max_probabilities)
