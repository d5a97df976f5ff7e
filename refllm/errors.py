"""The errors that bad input causes. Any other exception out of refllm is a bug in refllm."""

__all__ = [
    "BackendError",
    "Cancelled",
    "ChatTemplateError",
    "ContextOverflowError",
    "DownloadError",
    "InvalidInputError",
    "ModelFileError",
    "NumericalError",
    "RefllmError",
    "UnsupportedError",
]


class RefllmError(Exception):
    """Base of every error below. The message is one line that names the cause."""


class InvalidInputError(RefllmError, ValueError):
    """An argument, option or request has a value that makes no sense."""


class ContextOverflowError(InvalidInputError):
    """The tokens do not fit the context."""


class ChatTemplateError(InvalidInputError):
    """A chat template is broken, or rejected the messages."""


class ModelFileError(RefllmError, ValueError):
    """A model file is missing, damaged, or not what its name says."""


class UnsupportedError(RefllmError, ValueError):
    """The input is valid, but asks for something that refllm does not implement."""


class DownloadError(RefllmError):
    """A model could not be found on the hub, or fetched from it."""


class BackendError(RefllmError, RuntimeError):
    """A backend cannot run here, or was used after it was closed."""


class NumericalError(RefllmError, ArithmeticError):
    """The model produced NaN or infinity."""


class Cancelled(RefllmError):
    """Another thread asked a running step to stop."""
