"""The exceptions that whydiff raises. Each message names the cause and the next step."""

# Characters of a library's message that an error quotes. Chosen to fit three terminal lines.
MAX_QUOTE_LENGTH = 300


class WhydiffError(Exception):
    """whydiff could not run. The command line prints the message and exits with status 2."""


class UsageError(WhydiffError):
    """An option is malformed, or the options contradict each other."""


class ModelError(WhydiffError):
    """The model cannot be read or has no reference that runs."""


class TensorError(WhydiffError):
    """Inputs or saved outputs cannot be read, or do not fit the model."""


class ReportError(WhydiffError):
    """A saved report cannot be read."""


class OutputError(WhydiffError):
    """A result cannot be written."""


class TargetError(WhydiffError):
    """The target is unknown, or cannot run on this machine."""


class TargetFailedError(TargetError):
    """The target started, but refused this model or wrote no usable outputs."""


class TargetCrashedError(TargetFailedError):
    """The target's process died from a signal, or ran past the timeout."""
