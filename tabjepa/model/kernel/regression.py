"""Kernel layers: attention over the labeled rows that solves a ridge regression instead of taking a softmax.

A small network keeps a state for each feature, from which it sets each layer's feature weights and noise. It then reads
the gradient of that layer's marginal likelihood, so a stack of layers is a learned optimizer of Gaussian processes.
The constant factors on the network's inputs only bring them to a scale of about 1.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells
from tabjepa.model.kernel.basis import CHANNEL_COUNT, RANK_FREQUENCIES
from tabjepa.model.kernel.inputs import KernelCells
from tabjepa.model.settings import KernelType, ModelSettings

STATE_WIDTH = 48
TABLE_STATISTIC_COUNT = 4
FIT_STATISTIC_COUNT = 4
INITIAL_EVIDENCE_WIDTH = 3 * CHANNEL_COUNT + 3
EVIDENCE_WIDTH = 4 * CHANNEL_COUNT + 3 + FIT_STATISTIC_COUNT
INITIAL_CHANNEL_WEIGHTS = (0.3, 0.05, 0.1, *(0.5 / frequency**2 for frequency in RANK_FREQUENCIES))
INITIAL_LOG_NOISE = -2.5
INITIAL_RELEVANCE_GAIN = 0.7
LOG_WEIGHT_RANGE = (-12, 6)
LOG_NOISE_RANGE = (-9, 4)
# exp(-30) is effectively 0, and smaller numbers soon become denormal, which a CPU multiplies very slowly.
MAX_EXPONENT = 30.0
# Smooths the Laplace kernel at distance 0, where the square root would magnify fp32 errors in the squared distance.
LAPLACE_SMOOTHING = 0.003
JITTER = 2e-4
MIN_CHANNEL_VARIATION = 1e-4


def encode_targets(cells: Cells) -> Tensor:
    """Return the regression targets [B, R, K]: a one-hot class, or the standardized target followed by zeros."""
    output_count = cells.class_values.shape[1]
    numeric_targets = functional.pad(cells.values[..., -1:], (0, output_count - 1))
    is_classification = cells.classes[:, None, None] > 0
    return torch.where(is_classification, functional.one_hot(cells.labels, output_count), numeric_targets)


@dataclass(frozen=True)
class LabeledRows:
    """The rows of a batch whose target is visible. A table with fewer than N of them is padded with zeros.

    Attributes:
        indices: Their row indices, [B, N].
        is_valid: 1 for a row and 0 for padding, [B, N, 1].
        count: Their number, [B, 1, 1].
        basis_mean: The mean of their basis functions, [B, 1, F, P].
        basis: Their centered basis functions, [B, N, F, P].
        target_mean: The mean of their targets, [B, 1, K].
        targets: Their centered targets, [B, N, K].
    """

    indices: Tensor
    is_valid: Tensor
    count: Tensor
    basis_mean: Tensor
    basis: Tensor
    target_mean: Tensor
    targets: Tensor

    @classmethod
    def from_cells(cls, cells: KernelCells, dtype: torch.dtype) -> Self:
        """Gather and center the labeled rows of `cells`, in at least the precision `dtype`."""
        indices = cells.labeled_rows.clamp(min=0)
        is_valid = (cells.labeled_rows >= 0)[..., None].to(dtype)
        count = is_valid.sum(dim=1, keepdim=True).clamp(min=1)
        targets = _gather_rows(encode_targets(cells), indices) * is_valid
        basis = _gather_rows(cells.basis, indices) * is_valid[..., None]
        target_mean = targets.sum(dim=1, keepdim=True) / count
        basis_mean = basis.sum(dim=1, keepdim=True) / count[..., None]
        centered_basis = (basis - basis_mean) * is_valid[..., None]
        centered_targets = (targets - target_mean) * is_valid
        return cls(indices, is_valid, count, basis_mean, centered_basis, target_mean, centered_targets)


@dataclass(frozen=True)
class RidgeSolution:
    """One layer's kernel ridge regression on the labeled rows.

    Attributes:
        weights: The factor on each basis function, [B, 1, F, P].
        points: The weighted basis functions of the labeled rows, [B, N, F·P].
        noise: The noise variance, [B, 1, 1].
        inverse: The inverse of the regularized kernel matrix, [B, N, N].
        coefficients: The dual coefficients, [B, N, K].
        residuals: The leave-one-out residuals, [B, N, K].
    """

    weights: Tensor
    points: Tensor
    noise: Tensor
    inverse: Tensor
    coefficients: Tensor
    residuals: Tensor


@dataclass(frozen=True)
class KernelEstimates:
    """The output of the kernel layers.

    Attributes:
        scores: Each layer's estimate of each row's target, [B, R, L, K]. For a labeled row it is leave-one-out.
        log_variance_ratio: The log of the last layer's predictive variance over its mean on the labeled rows, [B, R].
        errors: Each layer's leave-one-out mean squared error, [B, L].
        target_mean: The mean target of the labeled rows, which for classification is the class frequencies, [B, K].
        labeled_count: The number of labeled rows, [B].
    """

    scores: Tensor
    log_variance_ratio: Tensor
    errors: Tensor
    target_mean: Tensor
    labeled_count: Tensor


class KernelLayer(nn.Module):
    """One kernel ridge regression, and the network that chooses its hyperparameters.

    Attributes:
        read: Projects each feature's evidence to an update of its state.
        mix: Updates each feature's state from the mean and maximum over all features.
        weights: Maps a feature's state to the log weights of its basis functions.
        noise: Maps the mean state to the log noise variance.
        trust: The factor with which a feature's accumulated relevance is added to its log weights.
    """

    def __init__(self, kernel_type: KernelType, evidence_width: int) -> None:
        super().__init__()
        self.kernel_type = kernel_type
        self.read = nn.Linear(evidence_width + TABLE_STATISTIC_COUNT, STATE_WIDTH)
        self.mix = nn.Sequential(
            nn.Linear(3 * STATE_WIDTH, 2 * STATE_WIDTH), nn.GELU(), nn.Linear(2 * STATE_WIDTH, STATE_WIDTH)
        )
        self.weights = nn.Linear(STATE_WIDTH, CHANNEL_COUNT)
        self.noise = nn.Linear(STATE_WIDTH, 1)
        self.trust = nn.Parameter(torch.tensor(INITIAL_RELEVANCE_GAIN))
        with torch.no_grad():
            self.weights.weight.zero_()
            self.weights.bias.copy_(torch.tensor(INITIAL_CHANNEL_WEIGHTS).log())
            self.noise.weight.zero_()
            self.noise.bias.fill_(INITIAL_LOG_NOISE)

    def update_state(self, state: Tensor, evidence: Tensor) -> Tensor:
        """Return the next state [B, F, STATE_WIDTH] of each feature, given its `evidence` [B, F, ·]."""
        state = state + self.read(evidence)
        normalized = functional.layer_norm(state, (STATE_WIDTH,))
        summaries = (normalized.mean(dim=1, keepdim=True), normalized.amax(dim=1, keepdim=True))
        pooled = [summary.expand_as(normalized) for summary in summaries]
        return state + self.mix(torch.cat([normalized, *pooled], dim=-1))

    def solve_regression(self, state: Tensor, relevance: Tensor, labeled: LabeledRows) -> tuple[RidgeSolution, Tensor]:
        """Fit the regression whose hyperparameters follow from `state` [B, F, STATE_WIDTH] and `relevance` [B, F, 1].

        Returns:
            The solution, and its kernel matrix [B, N, N] without a gradient.
        """
        state = functional.layer_norm(state, (STATE_WIDTH,))
        log_weights = _soft_clamp(self.weights(state) + self.trust * relevance, *LOG_WEIGHT_RANGE)
        weights = (log_weights.exp() / state.shape[1]).sqrt()[:, None]
        noise = _soft_clamp(self.noise(state.mean(dim=1, keepdim=True)), *LOG_NOISE_RANGE).exp()
        points = (labeled.basis * weights).flatten(2)
        kernel = self.compute_kernel(points, points)
        ridge = noise + JITTER * (1 + points.detach().square().sum(dim=-1, keepdim=True))
        with torch.no_grad():
            system = kernel * labeled.is_valid * labeled.is_valid.mT
            system.diagonal(dim1=1, dim2=2).add_(ridge[..., 0])
            inverse = _invert_positive_definite(system)
            unrefined = inverse @ labeled.targets
        # One step of iterative refinement has the solution's exact gradient, without a backward pass of the inversion.
        system_error = (labeled.targets - kernel @ unrefined - ridge * unrefined) * labeled.is_valid
        coefficients = unrefined + inverse @ system_error
        residuals = coefficients.detach() / inverse.diagonal(dim1=1, dim2=2)[..., None]
        return RidgeSolution(weights, points, noise, inverse, coefficients, residuals), kernel.detach()

    def compute_kernel(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the kernel matrix [B, I, J] between the points `left` [B, I, F·P] and `right` [B, J, F·P]."""
        if self.kernel_type == "additive":
            return left @ right.mT
        # The squared distance |a - b|² is the single product [a, |a|², 1] · [-2b, 1, |b|²].
        left = torch.cat([left, left.square().sum(dim=-1, keepdim=True)], dim=-1)
        left = functional.pad(left, (0, 1), value=1)
        padded_right = functional.pad(-2 * right, (0, 1), value=1)
        right = torch.cat([padded_right, right.square().sum(dim=-1, keepdim=True)], dim=-1)
        if self.kernel_type == "gaussian":
            return (-left @ right.mT).clamp(-MAX_EXPONENT, 0).exp()
        distances = ((left @ right.mT).clamp(0, MAX_EXPONENT**2) + LAPLACE_SMOOTHING).sqrt()
        return (LAPLACE_SMOOTHING**0.5 - distances).exp()

    @torch.no_grad()
    def compute_evidence(self, solution: RidgeSolution, kernel: Tensor, labeled: LabeledRows) -> tuple[Tensor, Tensor]:
        """Describe the gradient of the log marginal likelihood with respect to each log weight and the log noise.

        That gradient is a gain in data fit minus a cost in complexity.

        Returns:
            The next layer's evidence [B, F, EVIDENCE_WIDTH], and the change [B, F, 1] of each feature's relevance.
        """
        inverse = solution.inverse * labeled.is_valid
        signal_variance = (solution.coefficients * labeled.targets).sum(dim=(1, 2), keepdim=True) / labeled.count
        coefficients = solution.coefficients * (signal_variance + 1e-9).rsqrt()
        gain, cost = map(_append_feature_total, self._compute_gain_and_cost(solution, kernel, coefficients, inverse))
        contrast = _compute_contrast(gain, cost)

        noise_gain = solution.noise * coefficients.square().sum(dim=(1, 2), keepdim=True)
        noise_cost = solution.noise * inverse.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None]
        residual_sum = solution.residuals.square().sum(dim=(1, 2), keepdim=True)
        total_sum = labeled.targets.square().sum(dim=(1, 2), keepdim=True)
        fit_statistics = [
            3 * _compute_contrast(noise_gain, noise_cost),
            noise_cost / labeled.count,
            0.5 * (residual_sum / (total_sum + 1e-9) + 1e-4).log(),
            0.3 * solution.noise.log(),
        ]
        evidence = [
            2 * contrast,
            0.5 * (gain - cost).asinh(),
            0.5 * cost.asinh(),
            0.3 * solution.weights[:, 0].square().add(1e-6).log() + 1,
            torch.cat(fit_statistics, dim=-1).expand(-1, gain.shape[1], -1),
        ]
        return torch.cat(evidence, dim=-1), 2 * contrast[..., -1:]

    def _compute_gain_and_cost(
        self, solution: RidgeSolution, kernel: Tensor, coefficients: Tensor, inverse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the two terms [B, F·P] of the gradient with respect to each log weight."""
        points = solution.points
        if self.kernel_type == "additive":
            return (points.mT @ coefficients).square().sum(dim=-1), (points * (inverse @ points)).sum(dim=1)
        # The negative derivative of the kernel with respect to the squared distance.
        slope = kernel if self.kernel_type == "gaussian" else kernel / (2 * (LAPLACE_SMOOTHING**0.5 - kernel.log()))
        gain = _sum_pair_distances(coefficients @ coefficients.mT * slope, points)
        cost = _sum_pair_distances(inverse * slope, points)
        return gain, cost


class KernelStack(nn.Module):
    """The layers of `settings.kernels`, each of which chooses its hyperparameters from the fit of the previous one."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(
            KernelLayer(kernel_type, EVIDENCE_WIDTH if depth else INITIAL_EVIDENCE_WIDTH)
            for depth, kernel_type in enumerate(settings.kernels)
        )

    def forward(self, cells: KernelCells, context: Context | None = None) -> KernelEstimates:
        """Fit each layer on the labeled rows, unless `context` has its solution, and estimate each row's target."""
        cache = {} if context is None else context.stored
        is_first_pass = self not in cache
        if is_first_pass:
            cache[self] = self._fit_layers(cells)
        labeled, solutions = cache[self]

        centered_basis = _gather_rows(cells.basis, cells.unlabeled_rows.clamp(min=0)) - labeled.basis_mean
        # A channel that is constant on the labeled rows, such as a missing flag, cannot tell which of them is nearest.
        is_varying = labeled.basis.abs().amax(dim=1, keepdim=True) > MIN_CHANNEL_VARIATION
        basis = centered_basis * is_varying
        layer_scores = []
        for layer, solution in zip(self.layers, solutions, strict=True):
            points = (basis * solution.weights).flatten(2)
            kernel = layer.compute_kernel(points, solution.points)
            layer_scores.append(kernel @ solution.coefficients)

        with torch.no_grad():  # the last layer's predictive variances
            kernel = kernel * labeled.is_valid.mT
            prior_variance = points.square().sum(dim=-1) if layer.kernel_type == "additive" else 1
            explained_variance = (kernel @ solution.inverse * kernel).sum(dim=-1)
            variance = (prior_variance - explained_variance).clamp(min=0) + solution.noise[..., 0]
            labeled_variance = 1 / solution.inverse.diagonal(dim1=1, dim2=2)
            variance_sum = (labeled_variance * labeled.is_valid[..., 0]).sum(dim=1, keepdim=True)
            mean_variance = variance_sum / labeled.count[..., 0] + 1e-9

        residuals = torch.stack([solution.residuals for solution in solutions], dim=2)
        scores = torch.stack(layer_scores, dim=2)
        log_variance_ratio = ((variance + JITTER) / mean_variance).log()
        row_indices = cells.unlabeled_rows
        if is_first_pass:
            scores = torch.cat([scores, labeled.targets[:, :, None] - residuals], dim=1)
            log_variance_ratio = torch.cat([log_variance_ratio, (labeled_variance / mean_variance).log()], dim=1)
            row_indices = torch.cat([row_indices, cells.labeled_rows], dim=1)
        row_count = cells.values.shape[1]
        return KernelEstimates(
            scores=_scatter_rows(scores + labeled.target_mean[:, None], row_indices, row_count),
            log_variance_ratio=_scatter_rows(log_variance_ratio, row_indices, row_count),
            errors=residuals.square().sum(dim=(1, 3)) / labeled.count[..., 0] + 1e-4,
            target_mean=labeled.target_mean[:, 0],
            labeled_count=labeled.count[:, 0, 0],
        )

    def _fit_layers(self, cells: KernelCells) -> tuple[LabeledRows, list[RidgeSolution]]:
        labeled = LabeledRows.from_cells(cells, next(self.parameters()).dtype)
        evidence = _compute_initial_evidence(labeled, cells)
        table_statistics = _compute_table_statistics(labeled, cells)
        state = evidence.new_zeros(())
        relevance = evidence.new_zeros(())
        solutions = []
        for layer in self.layers:
            state = layer.update_state(state, torch.cat([evidence, table_statistics], dim=-1))
            solution, kernel = layer.solve_regression(state, relevance, labeled)
            if layer is not self.layers[-1]:
                evidence, relevance_change = layer.compute_evidence(solution, kernel, labeled)
                relevance = relevance + relevance_change
                # The inverses are most of a context's memory, and only the last is read again: store a placeholder.
                solution = replace(solution, inverse=solution.noise)
            solutions.append(solution)
        return labeled, solutions


@torch.no_grad()
def _compute_initial_evidence(labeled: LabeledRows, cells: KernelCells) -> Tensor:
    """Return each feature's moments and its correlations with the target, [B, F, INITIAL_EVIDENCE_WIDTH]."""
    basis = labeled.basis
    count = labeled.count
    variance = basis.square().sum(dim=1) / count
    squared_covariance = (basis.flatten(2).mT @ labeled.targets / count).square().sum(dim=-1).view_as(variance)
    total_sum = labeled.targets.square().sum(dim=(1, 2), keepdim=True)
    squared_correlation = squared_covariance / (variance * total_sum / count + 1e-6)
    third_moment = basis[..., :1].pow(3).sum(dim=1) / count
    fourth_moment = basis[..., :1].pow(4).sum(dim=1) / count
    evidence = [
        variance,
        3 * squared_correlation.sqrt(),
        0.5 * (count * squared_correlation).log1p(),
        third_moment.abs().log1p(),
        fourth_moment.log1p() - 1,
        0.5 * cells.residual_variance[..., None].log(),
    ]
    return torch.cat(evidence, dim=-1)


@torch.no_grad()
def _compute_table_statistics(labeled: LabeledRows, cells: KernelCells) -> Tensor:
    """Return the table's size and task, repeated for each feature, [B, F, TABLE_STATISTIC_COUNT]."""
    feature_count = labeled.basis.shape[2]
    class_counts = cells.classes[:, None, None].to(labeled.count.dtype)
    statistics = [
        (labeled.count / 200).log(),
        (torch.full_like(labeled.count, feature_count) / 12).log(),
        class_counts.sign(),
        (class_counts / 2).clamp(min=1).log(),
    ]
    return torch.cat(statistics, dim=-1).expand(-1, feature_count, -1)


def _sum_pair_distances(pair_weights: Tensor, points: Tensor) -> Tensor:
    """Return -Σ pair_weights[i, j] (points[i] - points[j])² for each coordinate. The weights must be symmetric."""
    return 2 * (points * (pair_weights @ points - pair_weights.sum(dim=-1, keepdim=True) * points)).sum(dim=1)


def _append_feature_total(values: Tensor) -> Tensor:
    """Convert `values` [B, F·P] to [B, F, P + 1], whose last entry is the sum over the feature's channels."""
    by_feature = values.unflatten(1, (-1, CHANNEL_COUNT))
    return torch.cat([by_feature, by_feature.sum(dim=-1, keepdim=True)], dim=-1)


def _compute_contrast(gain: Tensor, cost: Tensor) -> Tensor:
    """Return `gain - cost`, normalized to (-1, 1)."""
    return (gain - cost) / (gain.abs() + cost.abs() + 0.1)


def _invert_positive_definite(system: Tensor) -> Tensor:
    """Invert `system` [B, N, N]. A matrix that is not positive definite gives NaN, so the run diverges, not fails."""
    factor, error_codes = torch.linalg.cholesky_ex(system)
    factor *= torch.where(error_codes > 0, torch.nan, 1.0)[:, None, None]
    return torch.cholesky_inverse(factor) if system.is_cpu else _invert_cholesky_unchecked(factor)


def _invert_cholesky_unchecked(factor: Tensor) -> Tensor:
    """Compute `torch.cholesky_inverse` without its error check, which makes the host wait for a GPU."""
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse_factor.mT @ inverse_factor


def _soft_clamp(values: Tensor, low: float, high: float) -> Tensor:
    return low + functional.softplus(values - low) - functional.softplus(values - high)


def _gather_rows(values: Tensor, row_indices: Tensor) -> Tensor:
    """Return the rows [B, N, ...] of `values` [B, R, ...] at `row_indices` [B, N]."""
    table_indices = torch.arange(len(row_indices), device=row_indices.device)[:, None]
    return values[table_indices, row_indices]


def _scatter_rows(values: Tensor, row_indices: Tensor, row_count: int) -> Tensor:
    """Invert `_gather_rows`. Padding, whose index is -1, is written to an extra row that is then dropped."""
    table_indices = torch.arange(len(row_indices), device=row_indices.device)[:, None]
    scattered = values.new_zeros(len(row_indices), row_count + 1, *values.shape[2:])
    scattered[table_indices, row_indices] = values
    return scattered[:, :row_count]
