"""The `model` section of a recipe."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, ValidationInfo, model_validator

from tabjepa.components.spec import ComponentInterface, ComponentSpec
from tabjepa.errors import InputError
from tabjepa.settings import Integer, NonNegativeInt, Number, PositiveInt

BinSupport = Annotated[Number, Field(ge=1, le=8)]
KernelType = Literal["additive", "gaussian", "laplace"]

TRANSFORMER_KEYS = ("block", "row_summary", "similarity_init", "group", "kernels", "blend", "learned_features")
# The validation context for stored settings. They may set keys that their network ignores, and digests include those.
ALLOW_IGNORED_KEYS: Mapping[str, bool] = MappingProxyType({"allow_ignored_keys": True})


class BlockSettings(ComponentSpec):
    """The class of the transformer's blocks and of its predictor's.

    Attributes:
        name: `standard`, or a custom block as `FILE.py:OBJECT` or `package.module:OBJECT`.
    """

    interface = ComponentInterface("block", ("settings",), {"standard": "tabjepa.model.transformer.blocks:Block"})
    name: str


class ModelSettings(ComponentSpec):
    """The network's class and architecture.

    The keys from `block` on belong to the `transformer` network, and `replica` rejects any value but their defaults.
    A custom network receives all keys.

    Attributes:
        name: `transformer`, `replica` or a custom network. The `args` of `replica` are `cls_columns` (4), `rotary`
            (true) and `pre_norm` (false).
        width: The size of each cell's embedding. It must be a multiple of `heads`.
        layers: The number of blocks in the encoder.
        heads: The number of attention heads.
        mlp_ratio: The hidden width of a block's MLP, as a multiple of `width`.
        bins: The number of the head's outputs.
        support: The bins cover the values within this many standard deviations of a column's mean.
        max_classes: The maximum number of classes in one pass: at least `prior.max_classes`, and at most `bins`.
        class_labels: With `embedding`, a class label enters as an embedding and is predicted by the head's first
            outputs. With `value`, as in the paper, it is a value like any other, and each class has its own bin.
        code_width: The size of the random code that identifies each column.
        predictor_layers: The number of blocks in the predictor; the paper's `jepa` has 4. With 0 there is no
            predictor and no target encoder.
        head_reads: The module whose output the head reads. `predictor` is the variant that collapsed in the paper.
        context_split: Whether hidden cells are excluded from the keys in the encoder pass that feeds the predictor.
        mask_tokens: Whether hidden cells enter the predictor as a mask token. If false, they enter as encoded, and
            attend to each other.
        block: The class of each block.
        row_summary: Whether each cell's embedding includes a projection of its row's visible values.
        similarity_init: Whether column attention is initialized to copy from similar cells.
        group: The number of features that share one token. Above 1, a predictor needs `learned_features`.
        kernels: The kernel of each ridge regression layer in front of the transformer: `additive`, `gaussian` or
            `laplace`. With any, a predictor needs `learned_features`.
        blend: Whether the kernel layers' estimates are blended into the prediction. If false, they are only hints to
            the transformer, and the head predicts alone, as in a probe. It needs `kernels`.
        learned_features: Whether an encoder over cells computes the kernel layers' input, in place of fixed functions.
    """

    interface = ComponentInterface(
        "network",
        ("settings",),
        {
            "transformer": "tabjepa.model.transformer.network:Transformer",
            "replica": "tabjepa.model.replica.network:Replica",
        },
    )
    # The names, order and defaults of these fields are part of stored digests.
    name: str = "transformer"
    width: Annotated[Integer, Field(ge=8, le=4_096)] = 256
    layers: Annotated[PositiveInt, Field(le=64)] = 6
    heads: PositiveInt = 8
    mlp_ratio: Annotated[PositiveInt, Field(le=16)] = 4
    bins: Annotated[Integer, Field(ge=2, le=4_096)] = 32
    support: BinSupport = 3.0
    max_classes: Annotated[Integer, Field(ge=2)] = 10
    class_labels: Literal["embedding", "value"] = "embedding"
    code_width: Annotated[PositiveInt, Field(le=1_024)] = 32
    predictor_layers: Annotated[NonNegativeInt, Field(le=64)] = 0
    head_reads: Literal["encoder", "predictor"] = "encoder"
    context_split: bool = True
    mask_tokens: bool = True
    block: BlockSettings = BlockSettings(name="standard")
    row_summary: bool = True
    similarity_init: bool = True
    group: Annotated[PositiveInt, Field(le=128)] = 1
    kernels: Annotated[tuple[KernelType, ...], Field(max_length=32)] = ()
    blend: bool = True
    learned_features: bool = False

    @model_validator(mode="after")
    def _validate_shared_keys(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) is not a multiple of heads ({self.heads})")
        if self.max_classes > self.bins:
            raise ValueError(f"max_classes ({self.max_classes}) exceeds bins ({self.bins}); each class needs a bin")
        if self.head_reads == "predictor" and not self.predictor_layers:
            raise ValueError("head_reads is predictor, but predictor_layers is 0")
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _reject_ignored_keys(cls, values: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        settings = handler(values)
        # pydantic also calls this for an instance, which has been validated before, possibly as stored settings.
        is_exempt = isinstance(values, cls) or (info.context or {}).get("allow_ignored_keys")
        if not is_exempt:
            settings.validate_family_keys()
        return settings

    @model_validator(mode="after")
    def _validate_transformer_keys(self) -> Self:
        if self.predictor_layers and self.group > 1 and not self.learned_features:
            raise ValueError(f"predictor_layers needs group: 1 or learned_features: true, but group is {self.group}")
        if self.learned_features and not (self.kernels and self.head_reads == "encoder"):
            raise ValueError("learned_features needs at least one layer in kernels, and head_reads: encoder")
        if self.kernels and self.predictor_layers and not self.learned_features:
            raise ValueError("predictor_layers needs kernels: [] or learned_features: true")
        if self.kernels and self.class_labels == "value":
            raise ValueError("kernels needs class_labels: embedding")
        return self

    @model_validator(mode="after")
    def _validate_replica_keys(self) -> Self:
        if self.name != "replica":
            return self
        if self.class_labels != "value":
            raise ValueError("the replica network needs class_labels: value")
        head_width = self.width // self.heads
        if self.args.get("rotary", True) and head_width % 2:
            raise ValueError(f"rotary positions need an even width / heads, not {head_width}")
        return self

    def validate_family_keys(self) -> None:
        """Raise `InputError` if a key that this built-in network ignores differs from its default."""
        if self.name == "replica":
            ignored_keys: tuple[str, ...] = TRANSFORMER_KEYS
            network = "the replica network"
        elif self.name == "transformer" and not self.kernels:
            ignored_keys = ("blend",)
            network = "a transformer without kernels"
        else:
            return
        fields = type(self).model_fields
        changed_keys = [f"model.{key}" for key in ignored_keys if getattr(self, key) != fields[key].default]
        if changed_keys:
            raise InputError(f"{network} ignores {', '.join(changed_keys)}; remove the key or set it to its default")

    @property
    def reference(self) -> str:
        """The network class as `module:OBJECT`. With `kernels`, the `transformer` is a kernel network."""
        if self.name != "transformer" or not self.kernels:
            return super().reference
        class_name = "EncodedKernelNetwork" if self.learned_features else "KernelNetwork"
        return f"tabjepa.model.kernel.network:{class_name}"

    def to_probe_settings(self) -> Self:
        """Return the settings of a probe: the same encoder, under a head that reads only the encoder's embeddings.

        That excludes the blend, which predicts from the kernel layers whatever the embeddings hold.
        """
        changes = {"predictor_layers": 0, "head_reads": "encoder", "blend": self.blend and not self.kernels}
        return self.model_copy(update=changes)
