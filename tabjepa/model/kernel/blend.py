"""The connection between the kernel layers and the transformer: hints for its input, and base logits for its head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.kernel.inputs import KernelCells
from tabjepa.model.kernel.regression import KernelEstimates
from tabjepa.model.layers import to_full_precision
from tabjepa.model.settings import ModelSettings

CLASS_STATE_WIDTH = 32
# Ridge scores of classes approximate probabilities but can be negative. A softplus of this width makes them positive.
SCORE_SOFTPLUS_WIDTH = 0.04
# The scale of a logistic distribution whose standard deviation is 1, which is about √3 / π.
LOGISTIC_SCALE_PER_STD = 0.55
MIN_LOGISTIC_SCALE = 0.01


class Blend(nn.Module):
    """Combines the kernel layers' estimates into a predictive distribution, with weights that the transformer sets.

    Attributes:
        hint: Projects a row's estimates and errors to an embedding.
        cell: Projects a feature cell's imputed value and residual variance to an embedding.
        decide: Maps a cell's embedding to a gate logit for each layer, a shift, a log scale and a log class gain.
        sharpness: The log strength of the gate's preference for layers with a low leave-one-out error.
        class_scores: Projects one class's scores to a hidden state.
        class_row: Projects the cell's embedding to that hidden state.
        class_out: Maps that hidden state to a correction of the class's logit.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        layer_count = len(settings.kernels)
        width = settings.width
        self.hint = nn.Linear(4 * layer_count + 2, width)
        self.cell = nn.Linear(2, width)
        self.decide = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, layer_count + 3))
        self.sharpness = nn.Parameter(torch.zeros(()))
        self.class_scores = nn.Linear(2 * layer_count + 3, CLASS_STATE_WIDTH)
        self.class_row = nn.Linear(width, CLASS_STATE_WIDTH)
        self.class_out = nn.Linear(CLASS_STATE_WIDTH, 1, bias=False)
        for parameter in (*self.decide[-1].parameters(), self.class_out.weight):
            nn.init.zeros_(parameter)

    def compute_hints(self, estimates: KernelEstimates, cells: KernelCells) -> Tensor:
        """Embed the layers' estimates for each row, and their errors on that row and on the table, as [B, R, D]."""
        scores = estimates.scores.detach()
        is_classification = (cells.classes > 0)[:, None, None]
        is_labeled = ~(cells.hidden | cells.missing)[..., -1:]
        labels = cells.labels[:, :, None, None].expand(*scores.shape[:3], 1)
        label_scores = scores.gather(-1, labels)[..., 0]
        residuals = torch.where(is_classification, 1 - label_scores, cells.values[..., -1:] - scores[..., 0])
        scaled_residuals = (residuals * is_labeled * estimates.errors[:, None].rsqrt()).asinh()
        predictions = torch.where(is_classification, scores.amax(dim=-1), scores[..., 0])

        log_errors = estimates.errors.log()[:, None]
        sqrt_count = estimates.labeled_count[:, None, None].sqrt()
        excess_errors = (sqrt_count * (log_errors - log_errors.amin(dim=-1, keepdim=True))).log1p()
        table_statistics = torch.cat([0.5 * log_errors, excess_errors, (sqrt_count / 14).log()], dim=-1)
        table_statistics = table_statistics.expand(-1, scores.shape[1], -1)
        hints = [predictions, scaled_residuals, table_statistics, estimates.log_variance_ratio[..., None]]
        return self.hint(torch.cat(hints, dim=-1))

    def forward(self, latents: Tensor, estimates: KernelEstimates, cells: KernelCells, query_indices: Tensor) -> Tensor:
        """Return base logits [M, bins] for the cells at `query_indices`, to which the value head's logits are added.

        A numeric target gets a logistic distribution around the gated mean of the layers' estimates, and a feature
        cell gets one around its linear imputation.
        """
        _, row_count, column_count = cells.values.shape
        row_indices = query_indices // column_count
        column_indices = query_indices % column_count
        table_indices = row_indices // row_count
        is_target = column_indices == column_count - 1
        feature_indices = column_indices.clamp(max=column_count - 2)
        imputed_values = cells.basis.flatten(0, 1)[row_indices, feature_indices, 0]
        imputation_variance = cells.residual_variance[table_indices, feature_indices]
        imputation = torch.stack([imputed_values, imputation_variance.log()], dim=-1) * ~is_target[:, None]
        latents = to_full_precision(latents) + self.cell(imputation)
        layer_count = len(self.settings.kernels)
        gate_logits, shift, log_scale, log_class_gain = self.decide(latents).split([layer_count, 1, 1, 1], dim=-1)

        scores = estimates.scores.flatten(0, 1)[row_indices]
        errors = estimates.errors[table_indices]
        error_penalties = self.sharpness.exp() * estimates.labeled_count[table_indices, None].sqrt() * errors.log()
        gate = (gate_logits - error_penalties).softmax(dim=-1)
        blended_scores = (gate[..., None] * scores).sum(dim=1)

        mean = torch.where(is_target, blended_scores[:, 0], imputed_values)[:, None]
        std = torch.where(is_target, errors.amin(dim=-1), imputation_variance).sqrt()[:, None]
        location = mean + shift * std
        scale = LOGISTIC_SCALE_PER_STD * std * log_scale.clamp(-4, 4).exp() + MIN_LOGISTIC_SCALE
        value_logits = self._compute_logistic_logits(location, scale)
        class_frequencies = estimates.target_mean[table_indices]
        class_logits = self._compute_class_logits(latents, scores, blended_scores, class_frequencies, log_class_gain)
        class_logits = functional.pad(class_logits, (0, value_logits.shape[1] - class_logits.shape[1]))
        is_label = is_target & (cells.classes[table_indices] > 0)
        return torch.where(is_label[:, None], class_logits, value_logits)

    def _compute_class_logits(
        self, latents: Tensor, scores: Tensor, blended_scores: Tensor, class_frequencies: Tensor, log_gain: Tensor
    ) -> Tensor:
        """Return logits [M, K]. Each is the same function of its class's scores, so the class order has no effect."""
        logits = functional.softplus(blended_scores / SCORE_SOFTPLUS_WIDTH).add(1e-4).log()
        margins = scores - scores.amax(dim=-1, keepdim=True)
        summaries = [0.3 * logits, 2 * blended_scores, 0.5 * class_frequencies.clamp(min=1e-3).log()]
        class_summaries = torch.stack(summaries, dim=-1)
        state = self.class_scores(torch.cat([2 * scores.mT, 2 * margins.mT, class_summaries], dim=-1))
        state = functional.gelu(state + self.class_row(latents)[:, None])
        return logits * log_gain.clamp(-3, 3).exp() + self.class_out(state)[..., 0]

    def _compute_logistic_logits(self, location: Tensor, scale: Tensor) -> Tensor:
        """Return the log mass [M, bins] of a logistic distribution in each bin. The outer bins include its tails."""
        bin_count = self.settings.bins
        support = self.settings.support
        inner_edges = torch.linspace(-support, support, bin_count + 1, device=location.device)[1:-1]
        edges = (inner_edges - location) / scale
        # The mass between edges a and b is sigmoid(b) · sigmoid(-a) · (1 - exp(a - b)).
        log_cdf = functional.logsigmoid(edges)
        log_width_factor = torch.log(-torch.expm1(-2 * support / bin_count / scale)).expand(-1, bin_count - 2)
        upper_terms = functional.pad(log_cdf, (0, 1))
        lower_terms = functional.pad(log_cdf - edges, (1, 0))
        return upper_terms + lower_terms + functional.pad(log_width_factor, (1, 1))
