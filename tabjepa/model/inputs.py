"""A network's input, `Cells`, and the `Scale` that prepares it from a table."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from tabjepa.model.settings import ModelSettings

MAX_STANDARDIZED_VALUE = 8.0
# A column whose standard deviation is below this fraction of its mean is constant up to rounding.
MIN_RELATIVE_STD = 1e-12
# The fields of `Cells` whose second dimension is the rows.
ROW_FIELDS = ("values", "missing", "hidden", "labels")


def send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. A copy to a GPU goes through pinned memory, so that the host does not wait."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


@dataclass(frozen=True)
class Cells:
    """A batch of B tables of R rows and C columns, with the target column last.

    `values` and `labels` include the contents of hidden cells, because losses need them. An encoder must not read
    those: `TableNetwork.latents` passes it `masked()`. K is `ModelSettings.max_classes`.

    Attributes:
        values: The standardized values [B, R, C], with 0 in missing cells.
        missing: Booleans [B, R, C] for the cells that have no value.
        hidden: Booleans [B, R, C] for the cells to predict. A missing cell is never hidden.
        labels: The class id of each row, [B, R]. It is 0 for regression.
        classes: The number of classes of each table, [B]. It is 0 for regression.
        class_values: Each class id, standardized like the target column, [B, K].
        class_bins: The index of the head's logit for each class, [B, K].
        codes: A random code that identifies each column, [B, C, code_width].
        context_rows: The number of leading rows that may be attended to. None is all rows.
    """

    values: Tensor
    missing: Tensor
    hidden: Tensor
    labels: Tensor
    classes: Tensor
    class_values: Tensor
    class_bins: Tensor
    codes: Tensor
    context_rows: int | None = field(default=None, kw_only=True)

    def tensors(self) -> dict[str, Any]:
        """Return the tensor fields by name, including those of a subclass."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        """Return a copy whose tensors are on `device`."""
        tensors: dict[str, Any] = {name: send_to_device(tensor, device) for name, tensor in self.tensors().items()}
        return replace(self, **tensors)

    def double(self) -> Self:
        """Return a copy whose floating-point tensors are fp64."""
        tensors = {name: tensor.double() for name, tensor in self.tensors().items() if tensor.is_floating_point()}
        return replace(self, **tensors)

    def unmasked(self) -> Self:
        """Return the full tables, in which no cell is hidden."""
        return replace(self, hidden=torch.zeros_like(self.hidden))

    def masked(self) -> Self:
        """Return a copy with zeros in place of the values and labels of hidden cells."""
        values = self.values.masked_fill(self.hidden, 0)
        labels = self.labels.masked_fill(self.hidden[..., -1], 0)
        return replace(self, values=values, labels=labels)

    def followed_by(self, below: Self) -> Self:
        """Append the rows of `below`, and make the rows of this batch the context rows of the result."""
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(self, name), getattr(below, name)], dim=1) for name in ROW_FIELDS
        }
        return replace(self, **tensors, context_rows=self.values.shape[1])

    def with_guesses(self, shown: Tensor) -> Tensor:
        """Return the values [B, R, C] for the transformer to embed.

        `shown` [B, R, C] has zeros in hidden and missing cells. It is returned unchanged, but a subclass may put
        imputed values there.
        """
        return shown

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Join batches with equal numbers of rows and columns along the table dimension."""
        first = parts[0]
        tensors: dict[str, Any] = {
            name: first._concatenate_field(name, [getattr(part, name) for part in parts]) for name in first.tensors()
        }
        return replace(first, **tensors)

    @classmethod
    def _concatenate_field(cls, name: str, tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors)


def get_hidden_indices(cells: Cells) -> Tensor:
    """Return the hidden cells as flat indices [M] into [B, R, C], which is the order of every per-cell output."""
    return cells.hidden.flatten().nonzero()[:, 0]


def compute_visible_moments(values: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean [C] and standard deviation [C] of the columns of `values` [R, C].

    Cells that are NaN or `hidden` [R, C] are excluded, so that a hidden value cannot reach the network's input.
    """
    is_visible = ~(hidden | np.isnan(values))
    visible_counts = np.maximum(is_visible.sum(axis=0), 1)
    mean = np.where(is_visible, values, 0).sum(axis=0, dtype=np.float64) / visible_counts
    centered = np.where(is_visible, values - mean, 0)
    return mean, np.sqrt(np.square(centered).sum(axis=0) / visible_counts)


@dataclass(frozen=True)
class Scale:
    """The preprocessing that is fitted on a table's context rows, and then converts any of its rows to `Cells`.

    This class standardizes each column. For other preprocessing, set `TableNetwork.scale` to a subclass.

    In every method, `values` is one table [R, C], with the target last and NaN in missing cells, and `hidden` is
    booleans [R, C] for the cells to predict.

    Attributes:
        limit: The magnitude at which standardized values are clipped.
        mean: The mean of each column's visible cells, [C].
        deviation: Their standard deviation [C], or 1 for a constant column.
    """

    limit: ClassVar[float] = MAX_STANDARDIZED_VALUE
    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, hidden: np.ndarray) -> Self:
        """Fit a scale on the cells that are neither missing nor hidden."""
        mean, std = compute_visible_moments(values, hidden)
        return cls(mean, np.where(std > MIN_RELATIVE_STD * np.abs(mean), std, 1.0))

    def codes(self, rng: np.random.Generator, model: ModelSettings) -> np.ndarray:
        """Sample the float32 codes [C, model.code_width] that identify the table's columns."""
        return sample_column_codes(rng, len(self.mean), model.code_width)

    def seen_features(self, values: np.ndarray, hidden: np.ndarray) -> Tensor:
        """Return the standardized, unclipped features [R, C - 1] in fp64, with NaN in missing and hidden cells."""
        standardized = (values - self.mean) / self.deviation
        return torch.from_numpy(np.where(hidden, np.nan, standardized)[:, :-1])

    def cells(
        self, values: np.ndarray, hidden: np.ndarray, classes: int, codes: np.ndarray, model: ModelSettings
    ) -> Cells:
        """Convert one table to a batch of one, on the CPU.

        Args:
            values: The table [R, C]. For classification, its last column holds class ids.
            hidden: Booleans [R, C] for the cells to predict.
            classes: The number of classes, or 0 for regression.
            codes: The result of `codes`, which must be the same for a table's context rows and its test rows.
            model: The network's settings.
        """
        missing = np.isnan(values)
        standardized = np.clip((values - self.mean) / self.deviation, -self.limit, self.limit)
        class_values = (np.arange(model.max_classes) - self.mean[-1]) / self.deviation[-1]
        class_bins = np.arange(model.max_classes)
        if classes and model.class_labels == "value":
            class_bins[:classes] = _assign_distinct_bins(class_values[:classes], model)
        labels = np.nan_to_num(values[:, -1]) if classes else np.zeros(len(values))
        arrays = {
            "values": np.where(missing, 0, standardized).astype(np.float32),
            "missing": missing,
            "hidden": hidden & ~missing,
            "labels": labels.astype(np.int64),
            "classes": np.array(classes),
            "class_values": class_values.clip(-self.limit, self.limit).astype(np.float32),
            "class_bins": class_bins,
            "codes": codes,
        }
        tensors: dict[str, Any] = {name: torch.from_numpy(array)[None] for name, array in arrays.items()}
        return Cells(**tensors)


def sample_column_codes(rng: np.random.Generator, column_count: int, width: int) -> np.ndarray:
    """Sample float32 codes [column_count, width] of norm √width.

    The codes of each block of `width` columns are orthogonal, so row summaries preserve the rows' inner products.
    """
    blocks = []
    for start in range(0, column_count, width):
        block_size = min(width, column_count - start)
        orthonormal, triangular = np.linalg.qr(rng.standard_normal((width, block_size)))
        blocks.append((orthonormal * np.sign(np.diag(triangular))).T)
    return (np.concatenate(blocks) * np.sqrt(width)).astype(np.float32)


def to_bins(values: Tensor, settings: ModelSettings) -> Tensor:
    """Return the bin index of each standardized value. The outermost bins include all values beyond the support."""
    positions = (values + settings.support) * (settings.bins / (2 * settings.support))
    return positions.floor().long().clamp(0, settings.bins - 1)


def _assign_distinct_bins(class_values: np.ndarray, settings: ModelSettings) -> np.ndarray:
    """Return each class's bin, shifted where classes would share one, as rare classes beyond the support do."""
    class_ids = np.arange(len(class_values))
    nearest_bins = to_bins(torch.from_numpy(class_values), settings).numpy()
    offsets = np.maximum.accumulate(nearest_bins - class_ids)
    return np.minimum(offsets, settings.bins - len(class_ids)) + class_ids
