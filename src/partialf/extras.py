"""Importing optional dependencies."""

from importlib import import_module
from typing import Any


def import_optional(module_name: str, extra_name: str) -> Any:
    """Import `module_name`, or raise an ImportError that names the extra `extra_name`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        package_name = module_name.partition(".")[0]
        raise ImportError(
            f"The optional dependency {package_name} is required but could not be imported. "
            f"Install it with: pip install 'partialf[{extra_name}]'"
        ) from error
