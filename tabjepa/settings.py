"""The base class and the field types of all settings."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """An immutable group of settings, which rejects unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Restore a pickle, with the default of each field that was added after it was written."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


def _reject_boolean(value: object) -> object:
    """Reject True and False, which pydantic would convert to 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _validate_ascending[Bounds: (tuple[int, int], tuple[float, float])](bounds: Bounds) -> Bounds:
    if bounds[0] > bounds[1]:
        raise ValueError("must be [lowest, highest]")
    return bounds


Ascending = AfterValidator(_validate_ascending)
Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[Integer, Field(ge=0)]
PositiveInt = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
NonNegativeFloat = Annotated[Number, Field(ge=0)]
PositiveFloat = Annotated[Number, Field(gt=0)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
OpenUnitInterval = Annotated[Number, Field(gt=0, lt=1)]
