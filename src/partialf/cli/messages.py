"""Errors, warnings and notes on standard error, with library options in flag syntax."""

import shlex
import sys
from dataclasses import fields

from partialf.cli.flags import Flags, ReadOptions, format_flag
from partialf.errors import NO_VALUE, Option, ParameterMessage
from partialf.options import FLAGS, Options

_FLAG_NAMES = frozenset(
    {*FLAGS, *(field.name for field in (*fields(Flags), *fields(ReadOptions)))}
    - {"command", "options", "read_options", "file", "model"}
)
_FIELDS_BY_PARAMETER = frozendict({"y": "response", "ids": "extract"})
_CORRELATION_FLAGS = frozendict(
    {"AR": "--ar", "RandomIntercept": "--random-intercept", "Kinship": "--kinship"}
)


def format_option(option: Option) -> str:
    """Return `option` in command-line syntax, or in Python syntax if it has no flag."""
    name, value = option
    if name == "correlation" and value is not None:
        if value is NO_VALUE:
            return "/".join(_CORRELATION_FLAGS.values())
        class_name = (value if isinstance(value, type) else type(value)).__name__
        return _CORRELATION_FLAGS.get(class_name, str(option))
    if name == "correlation":
        return f"no {format_option(Option(name))}"
    name = _FIELDS_BY_PARAMETER.get(name, name)
    if name not in _FLAG_NAMES:
        return str(option)

    flag = format_flag(name)
    if value is NO_VALUE:
        return flag
    if value is False and name in FLAGS and FLAGS[name].is_negatable:
        return f"--no-{flag.removeprefix('--')}"
    if value is None or isinstance(value, bool):
        is_set = value is not None and value != getattr(Options, name, False)
        return flag if is_set else f"no {flag}"
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        return f"{flag} NA" if name == "na_values" else f"no {flag}"
    return shlex.join([flag, *map(str, values)])


def print_diagnostic(severity: str, message: object) -> None:
    """Print `message` on one line of standard error, prefixed with `severity`."""
    if isinstance(message, ParameterMessage):
        message = message.format_message(format_option)
    print(f"partialf: {severity}: {' '.join(str(message).split())}", file=sys.stderr)


def print_note(text: str) -> None:
    """Print `text` as a note on standard error, unless it is empty."""
    if text:
        print_diagnostic("note", text)
