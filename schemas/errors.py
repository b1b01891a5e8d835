"""The library's exceptions. Every message states the cause and the remedy."""

import os

_DEFAULT_PUBLIC_MESSAGE = (
    "Your file was not scored, because of a fault on the organisers' side. "
    "This says nothing of your file. Please tell the organisers."
)


class VecheckError(Exception):
    """A usage error, or an invalid input other than the submission.

    Attributes:
        public: The message for a participant. It reveals nothing about a target or a reference.
        private: The full cause, for the organiser only. It may name paths, cells, genes, values and sizes.
    """

    def __init__(self, *message: object, public: str = _DEFAULT_PUBLIC_MESSAGE) -> None:
        super().__init__(*message)
        self.public = public
        self.private = str(self)


class ContractError(VecheckError):
    """A contract, gene list or setting is invalid."""


class AnchorError(VecheckError):
    """A floor and a ceiling cannot be used to compute a skill."""


def redact_error(error: Exception) -> VecheckError:
    """Convert `error` to a `VecheckError` whose text is its public message.

    Raise the result outside the `except` block, so that its `__context__` does not expose `error`.
    """
    source = error if isinstance(error, VecheckError) else VecheckError(f"{type(error).__name__}: {error}")
    error_class = next(cls for cls in (ContractError, AnchorError, VecheckError) if isinstance(source, cls))
    redacted = error_class(source.public, public=source.public)
    redacted.private = source.private
    redacted.add_note("For the organisers: the cause is in this error's attribute `private`.")
    return redacted


def print_debug_traceback() -> None:
    """Print the traceback of the current exception, unless VECHECK_DEBUG is unset, empty or 0."""
    if os.environ.get("VECHECK_DEBUG", "0") not in ("", "0"):
        import traceback

        traceback.print_exc()
