"""The exceptions and warnings of rankframe."""

from rankframe._utils.messages import Message, MessagePart


class _StructuredMessageError(Exception):
    """Keeps the parts of its message, so that the command can print arguments as flags."""

    def __init__(self, *parts: MessagePart) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)


class InputError(_StructuredMessageError, ValueError):
    """The data or an argument is invalid. The message says where, and how to correct it."""


class DataWarning(_StructuredMessageError, UserWarning):
    """The input was used, but has a property that may affect the results."""


class CodeWarning(DataWarning):
    """A number looks like a sentinel value: a code for missing data, such as 999 or -99.

    The command treats this warning as an error, unless it is told to keep the number.

    Attributes:
        sentinel_value: The suspected number.
    """

    sentinel_value: float = 0.0
