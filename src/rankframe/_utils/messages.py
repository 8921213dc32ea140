"""Structured messages, which the Python API and the command each format in their own syntax."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple, Self


class Option(NamedTuple):
    """A reference to an argument, which is `na=-1` in Python and a flag in the command."""

    name: str
    value: Any = ...
    """Ellipsis refers to the argument without a value."""
    python_equivalent: str | None = None
    """The text to print in Python, if only the command has this option."""

    def __str__(self) -> str:
        if self.python_equivalent:
            return self.python_equivalent
        if self.value is ...:
            return f"the argument {self.name}"
        return f"{self.name}={self.value!r}"


class Placeholder(NamedTuple):
    """A term that depends on the front end: `trends` calls a row covariate a site covariate."""

    name: str

    def __str__(self) -> str:
        return self.name


type MessagePart = str | Option | Placeholder


class Message(str):
    """A string in Python's syntax that keeps its `parts` for other front ends to format."""

    parts: tuple[MessagePart, ...]

    def __new__(cls, *parts: MessagePart) -> Self:
        flattened_parts: list[MessagePart] = []
        for part in parts:
            if isinstance(part, Message):
                flattened_parts.extend(part.parts)
            else:
                flattened_parts.append(part)
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(flattened_parts)
        return message

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parts

    def format_parts[P: (Option, Placeholder)](
        self, part_type: type[P], formatter: Callable[[P], str]
    ) -> Message:
        """Return a copy in which each part of `part_type` is replaced by `formatter(part)`."""
        parts = (formatter(part) if isinstance(part, part_type) else part for part in self.parts)
        return Message(*parts)


class Summary(Message):
    """A multi-line message that an interactive prompt displays without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def build_summary(lines: Iterable[str], notes: Iterable[str] = ()) -> Summary:
    """Join `lines` and `notes` with newlines. Unlike `str.join`, this keeps their parts."""
    parts: list[str] = []
    for line in [*lines, *(Message("Note: ", note) for note in notes)]:
        if parts:
            parts.append("\n")
        parts.append(line)
    return Summary(*parts)


def format_labels(labels: Iterable[object], max_count: int = 6) -> str:
    """List the first `max_count` labels, followed by "and more" if there are others."""
    first_labels = list(islice(labels, max_count + 1))
    text = ", ".join(map(_format_label, first_labels[:max_count]))
    return f"{text} and more" if len(first_labels) > max_count else text


def _format_label(label: object) -> str:
    if isinstance(label, tuple):
        return f"({format_labels(label)})"
    if isinstance(label, str):
        # Without the conversion, a NumPy string would print as np.str_('a').
        return repr(str(label))
    return str(label)
