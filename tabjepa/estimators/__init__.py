"""The scikit-learn estimators, which turn a caller's table into the numeric input of `tabjepa.inference`."""
