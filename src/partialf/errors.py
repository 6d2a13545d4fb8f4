"""Errors that store their parameter names, so that each interface can use its own syntax."""

from collections.abc import Callable, Iterator
from string.templatelib import Template, convert
from typing import Any, NamedTuple

NO_VALUE = sentinel("NO_VALUE")


class Option(NamedTuple):
    """A parameter that a message names, optionally with a value."""

    name: str
    value: Any = NO_VALUE

    def __str__(self) -> str:
        """Return ``missing`` or ``missing="drop"``. A class value is formatted as a constructor."""
        if self.value is NO_VALUE:
            return self.name
        if isinstance(self.value, type):
            return f"{self.name}=pf.{self.value.__name__}(...)"
        return (
            f'{self.name}="{self.value}"'
            if isinstance(self.value, str)
            else (f"{self.name}={self.value!r}")
        )


def _flatten_template(template: Template) -> Iterator[str | Option]:
    for segment in template:
        if isinstance(segment, str):
            yield segment
        elif isinstance(segment.value, Option):
            yield segment.value
        elif isinstance(segment.value, Template):
            yield from _flatten_template(segment.value)
        else:
            yield format(convert(segment.value, segment.conversion), segment.format_spec)


class ParameterMessage(Exception):
    """The base of errors and warnings whose message is a t-string with `Option` values.

    Nested t-strings are expanded, and other values are formatted as in an f-string.
    """

    def __init__(self, message: Template | str) -> None:
        self.segments = [message] if isinstance(message, str) else list(_flatten_template(message))
        super().__init__(self.format_message(str))

    @property
    def parameters(self) -> list[str]:
        """The names of the parameters in the message, in order."""
        return [segment.name for segment in self.segments if isinstance(segment, Option)]

    def format_message(self, format_option: Callable[[Option], str]) -> str:
        """Return the message with each `Option` rendered by `format_option`."""
        return "".join(p if isinstance(p, str) else format_option(p) for p in self.segments)


class ParameterError(ParameterMessage, ValueError):
    """An invalid argument.

    Examples
    --------
    >>> from partialf.errors import Option, ParameterError
    >>> error = ParameterError(t"{Option('lags')} requires {Option('cov', 'HAC')}; got {3}.")
    >>> str(error), error.parameters
    ('lags requires cov="HAC"; got 3.', ['lags', 'cov'])
    """


class TooFewRowsError(ParameterError):
    """The data has too few observations for the requested model or splits."""


class ParameterWarning(ParameterMessage, UserWarning):
    """A warning whose fix names parameters."""
