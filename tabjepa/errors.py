"""The exceptions and warnings that tabjepa raises.

A package derives its more specific exceptions from these. Failures of the storage are plain `OSError`s.
"""


class TabJEPAError(Exception):
    """The base class of tabjepa's exceptions."""


class InputError(TabJEPAError, ValueError):
    """The user's input is invalid. The message names the cause, and the command line exits with status 2."""


class ComponentError(InputError):
    """A component of a recipe violates its interface. The message names the component's file and line."""


class CorruptFileError(InputError):
    """A stored file cannot be parsed, or is inconsistent with the files beside it."""


class NoUsableGpuError(InputError):
    """A GPU is required, and torch cannot run on any."""


class RunError(TabJEPAError, RuntimeError):
    """The input is valid, but the work failed. The command line exits with status 1."""


class DivergenceError(RunError, ArithmeticError):
    """A loss, a gradient or a validation metric is not finite."""


class InsufficientMemoryError(RunError, MemoryError):
    """A run does not fit into its worker's memory."""


class ClusterError(RunError):
    """A Ray cluster cannot be started or reached."""


class ReadingWarning(UserWarning):
    """A table was parsed with an assumption or a loss of data that the user should check."""
