"""The Python API: one function for each thing that the command line does. Nothing here prints.

The stable names are those that `tabjepa` itself exports. Functions import torch, scikit-learn, Matplotlib, Ray and
MLflow only after they have validated their arguments, so that invalid input fails quickly.
"""
