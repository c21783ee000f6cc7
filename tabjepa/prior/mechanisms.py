"""The random functions of the `scm` prior, each from a node's parents [inputs, rows] to the node [width, rows].

Each call draws a new function from `rng` and applies it. The order of the draws is part of the prior's version.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from tabjepa.randomness import sample_log_uniform

Mechanism = Callable[[Generator, np.ndarray, int], np.ndarray]

ACTIVATIONS: list[Callable[[np.ndarray], np.ndarray]] = [
    np.tanh,
    lambda x: np.maximum(x, 0),
    lambda x: np.maximum(x, 0.2 * x),
    np.abs,
    np.square,
    np.sin,
    lambda x: np.exp(np.minimum(x, 3)),
    np.sign,
]
SECOND_LAYER_PROBABILITY = 0.3
FOURIER_FEATURE_COUNT = 24
GAUSSIAN_SLOPE_PROBABILITY = 0.6
# A curve's knots cover the standardized inputs within plus or minus this.
CURVE_SUPPORT = 3


def sample_normal(rng: Generator, *shape: int) -> np.ndarray:
    """Sample a float32 array of standard normal values."""
    return rng.standard_normal(shape, dtype=np.float32)


def standardize_variables(values: np.ndarray) -> np.ndarray:
    """Give each variable of `values` [..., rows] mean 0 and variance 1. A constant variable becomes 0."""
    row_count = values.shape[-1]
    centered = values - values.sum(axis=-1, keepdims=True) / row_count
    variance = np.square(centered).sum(axis=-1, keepdims=True) / row_count
    return centered / np.sqrt(variance + 1e-8)


def apply_linear_map(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply a linear map whose outputs have about unit variance. A few inputs may dominate, as in real tables."""
    weights = sample_normal(rng, width, len(inputs))
    importances = np.exp(1.5 * rng.random() * sample_normal(rng, len(inputs)))
    weights = weights * importances
    norms = np.sqrt(np.square(weights).sum(axis=1, keepdims=True) + 1e-8)
    return (weights / norms) @ inputs


def apply_mlp(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply an MLP with one or two hidden layers, each with a random activation."""
    layer_count = 2 if rng.random() < SECOND_LAYER_PROBABILITY else 1
    for _ in range(layer_count):
        unit_count = int(sample_log_uniform(rng, 2, 24))
        gain = sample_log_uniform(rng, 0.4, 2)
        preactivations = gain * apply_linear_map(rng, inputs, unit_count) + 0.7 * sample_normal(rng, unit_count, 1)
        activation = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
        inputs = standardize_variables(activation(preactivations))
    return apply_linear_map(rng, inputs, width)


def apply_tree_ensemble(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply a sum of oblivious trees, in which all nodes of a level split on the same input and threshold."""
    tree_count = int(sample_log_uniform(rng, 1, 9))
    depth = int(rng.integers(1, 5))
    split_inputs = rng.integers(len(inputs), size=(tree_count, depth))
    thresholds = inputs[split_inputs, rng.integers(inputs.shape[1], size=(tree_count, depth))]
    goes_right = inputs[split_inputs] > thresholds[..., None]  # [trees, depth, rows]
    leaf_indices = (goes_right * (1 << np.arange(depth))[:, None]).sum(axis=1)
    tree_offsets = (np.arange(tree_count) << depth)[:, None]
    leaf_values = sample_normal(rng, tree_count << depth, width)
    return leaf_values[leaf_indices + tree_offsets].sum(axis=0).T


def apply_gaussian_process(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply a draw from a Gaussian process, approximated by random Fourier features."""
    # A wide range of frequencies, with small amplitudes for the high ones, gives detail at every scale.
    relative_frequencies = np.exp(1.5 * rng.random() * sample_normal(rng, FOURIER_FEATURE_COUNT, 1))
    frequencies = sample_log_uniform(rng, 0.3, 2.5) * relative_frequencies
    phases = 2 * np.pi * rng.random((FOURIER_FEATURE_COUNT, 1), dtype=np.float32)
    amplitudes = sample_normal(rng, width, FOURIER_FEATURE_COUNT) / np.sqrt(1 + relative_frequencies.T)
    projections = apply_linear_map(rng, inputs, FOURIER_FEATURE_COUNT)
    return amplitudes @ np.cos(frequencies * projections + phases)


def apply_product(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Multiply two affine maps of the inputs."""
    factors = apply_linear_map(rng, inputs, 2 * width) + 1.5 * sample_normal(rng, 2 * width, 1)
    return factors[:width] * factors[width:]


def apply_additive_model(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Combine a curve of each input with products of a few curves: the main effects and interactions of real data."""
    terms = [_apply_curves(rng, inputs)]
    interaction_order = 1 + int(rng.integers(3))
    if interaction_order > 1:
        interaction_count = int(sample_log_uniform(rng, 1, len(inputs) + 2))
        input_indices = rng.integers(len(inputs), size=interaction_order * interaction_count)
        factors = _apply_curves(rng, inputs[input_indices]) + rng.random() * sample_normal(rng, len(input_indices), 1)
        interactions = factors.reshape(interaction_order, -1, inputs.shape[1]).prod(axis=0)
        terms.append(sample_log_uniform(rng, 0.3, 2) * standardize_variables(interactions))
    return apply_linear_map(rng, np.concatenate(terms), width)


def _apply_curves(rng: Generator, inputs: np.ndarray) -> np.ndarray:
    """Apply a separate piecewise linear function to each input, between a straight line and a random walk."""
    input_count = len(inputs)
    knot_count = int(sample_log_uniform(rng, 4, 40))
    roughness = sample_log_uniform(rng, 0.3, 4) * np.exp(sample_normal(rng, input_count, 1))
    mean_slopes = sample_normal(rng, input_count, 1)
    slope_noise = sample_normal(rng, input_count, knot_count)
    exponent = 1 if rng.random() < GAUSSIAN_SLOPE_PROBABILITY else 3
    slopes = mean_slopes + roughness * slope_noise**exponent
    positions = np.clip((inputs + CURVE_SUPPORT) * (knot_count / (2 * CURVE_SUPPORT)), 0, knot_count - 0.001)
    segments = positions.astype(np.int32)
    flat_segments = segments + knot_count * np.arange(input_count, dtype=np.int32)[:, None]
    end_values = slopes.cumsum(axis=1).take(flat_segments)
    offsets_from_end = positions - segments.astype(np.float32) - 1
    return standardize_variables(end_values + slopes.take(flat_segments) * offsets_from_end)


def apply_voronoi_lookup(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply a function that is constant within each cell of a Voronoi partition of the inputs."""
    region_count = int(sample_log_uniform(rng, 2, 16))
    region_values = sample_normal(rng, width, region_count)
    return region_values[:, assign_nearest_prototype(rng, inputs, region_count)]


def assign_nearest_prototype(rng: Generator, inputs: np.ndarray, prototype_count: int) -> np.ndarray:
    """Choose `prototype_count` random rows, and return for each row the index of the nearest of them."""
    prototypes = inputs[:, rng.permutation(inputs.shape[1])[:prototype_count]].T
    half_squared_norms = 0.5 * np.square(prototypes).sum(axis=1, keepdims=True)
    return (prototypes @ inputs - half_squared_norms).argmax(axis=0)


# A mechanism's probability is proportional to its number of entries.
MECHANISMS: list[Mechanism] = [
    *[apply_linear_map] * 4,
    *[apply_mlp] * 3,
    apply_tree_ensemble,
    *[apply_gaussian_process] * 2,
    apply_product,
    apply_voronoi_lookup,
]


def apply_random_mechanism(rng: Generator, inputs: np.ndarray, width: int) -> np.ndarray:
    """Apply one of `MECHANISMS`, and standardize its outputs."""
    mechanism = MECHANISMS[rng.integers(len(MECHANISMS))]
    return standardize_variables(mechanism(rng, inputs, width))
