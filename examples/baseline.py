"""A custom baseline: nearest neighbors on standardized features."""

from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def neighbours(task, count=5):
    """Return an unfitted estimator with `count` neighbors. `task` is "classification" or "regression"."""
    estimator_class = KNeighborsClassifier if task == "classification" else KNeighborsRegressor
    return make_pipeline(StandardScaler(), estimator_class(count, weights="distance"))
