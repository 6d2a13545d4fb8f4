"""Validation of the `device` option of screens."""

from contextlib import AbstractContextManager

from partialf.backends.device import use_device
from partialf.errors import Option, ParameterError
from partialf.inputs.design import Design


def enter_device(design: Design, has_many_products: bool = True) -> AbstractContextManager[None]:
    """Return the context in which a screen of `design` uses the device of its options, if any.

    `has_many_products` is whether each column is multiplied by several responses, permutations or
    other columns. Raise ParameterError if the screen has no matrix product that the device
    supports.
    """
    options, device = design.options, Option("device")
    if options.device is None:
        return use_device(None)
    conflicts = [Option(name) for name in ("cov", "clusters") if getattr(options, name) is not None]
    if options.missing == "pairwise":
        conflicts.append(Option("missing", "pairwise"))
    if conflicts:
        raise ParameterError(
            t"{device} computes only classical tests on complete columns; got {conflicts[0]}. "
            t"Remove one of the two options."
        )
    if not has_many_products:
        raise ParameterError(
            t"{device} requires several numeric responses or {Option('permutations')}; got one "
            t"response, whose single pass over X is faster than an upload. Remove {device}."
        )
    return use_device(options.device)
