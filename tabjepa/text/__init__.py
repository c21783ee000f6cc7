"""Text columns to numbers: embedders and reducers, as scikit-learn transformers."""

from tabjepa.text.embedders import GapEmbedder, NgramEmbedder
from tabjepa.text.pretrained import FastTextEmbedder, SentenceEmbedder
from tabjepa.text.reducers import LassoReducer, PCAReducer, RidgeReducer, ShapReducer, TTestReducer

__all__ = [
    "FastTextEmbedder",
    "GapEmbedder",
    "LassoReducer",
    "NgramEmbedder",
    "PCAReducer",
    "RidgeReducer",
    "SentenceEmbedder",
    "ShapReducer",
    "TTestReducer",
]
