"""The options that the functions, the estimators and the command line share.

An option is one field of `Options`, which has its type, default and flag, and one key in the
TypedDict of the functions that accept it. The key is needed because a type checker reads
``**options: Unpack[...]`` only from a literal TypedDict. Signatures, estimator parameters,
command-line flags and the flag syntax in error messages are all derived from the field and the key.

This module imports no numerical library, so that ``partialf --help`` starts quickly.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict, get_args

CRITERIA = ("aic", "aicc", "bic", "ebic", "adj_r2", "cp")
MISSING_POLICIES = ("raise", "drop", "level", "mean")
HC_COVARIANCE_TYPES = ("HC0", "HC1", "HC2", "HC3")

COLUMN_ARGUMENT: frozendict[str, Any] = frozendict(metavar="NAME")
COLUMN_LIST_ARGUMENT: frozendict[str, Any] = frozendict(metavar="NAME", nargs="+", action="extend")

type Progress = bool | Callable[[int, int], object] | None
"""Whether to show a progress bar, or a callback that receives (completed, total)."""


class Flag:
    """The command-line flag of an option.

    `parser_arguments` are passed to `argparse.ArgumentParser.add_argument`. An option with a
    Boolean default needs none. If `is_negatable`, both --name and --no-name are accepted.
    """

    def __init__(
        self, help: str, *aliases: str, is_negatable: bool = False, **parser_arguments: Any
    ) -> None:
        self.help = help
        self.aliases = aliases
        self.is_negatable = is_negatable
        self.parser_arguments = parser_arguments

    @property
    def names_columns(self) -> bool:
        """Whether the flag's values are column names."""
        return self.parser_arguments.get("metavar") == COLUMN_ARGUMENT["metavar"]


@dataclass(kw_only=True)
class Options:
    """The options of one call, before validation."""

    data: Any = None
    na_values: Any = None
    groups: Any = None
    correlation: Any = None
    exclude: Annotated[Any, Flag("columns to exclude", **COLUMN_LIST_ARGUMENT)] = None
    covariates: Annotated[
        Any, Flag("columns to include in every model", "--covariate", **COLUMN_LIST_ARGUMENT)
    ] = None
    absorb: Annotated[Any, Flag("factors to absorb as fixed effects", **COLUMN_LIST_ARGUMENT)] = (
        None
    )
    interact: Annotated[
        Any, Flag("test each column's interaction with this column", **COLUMN_ARGUMENT)
    ] = None
    weights: Annotated[Any, Flag("a column of precision weights", **COLUMN_ARGUMENT)] = None
    frequencies: Annotated[Any, Flag("a column of row counts", **COLUMN_ARGUMENT)] = None
    missing: Annotated[
        str,
        Flag("the missing-value policy (default: raise)", choices=[*MISSING_POLICIES, "pairwise"]),
    ] = "raise"
    intercept: Annotated[bool, Flag("fit without an intercept")] = True
    cov: Annotated[
        str | None, Flag("a robust covariance type", choices=[*HC_COVARIANCE_TYPES, "HAC"])
    ] = None
    lags: Annotated[int | None, Flag("the maximum lag for --cov HAC", type=int, metavar="L")] = None
    clusters: Annotated[
        Any, Flag("one or two columns of cluster labels", **COLUMN_LIST_ARGUMENT)
    ] = None
    time: Annotated[Any, Flag("a column of dates or integer periods", **COLUMN_ARGUMENT)] = None
    moderated: Annotated[
        bool | None,
        Flag("use empirical Bayes variances (default: for small classes)", is_negatable=True),
    ] = None

    criterion: Annotated[str | None, Flag("the selection criterion", choices=[*CRITERIA, "cv"])] = (
        None
    )
    each_size: Annotated[bool, Flag("also find the best model of every size")] = False
    min_terms: Annotated[int | None, Flag("select at least K terms", type=int, metavar="K")] = None
    max_terms: Annotated[int | None, Flag("select at most K terms", type=int, metavar="K")] = None
    p_enter: Annotated[
        float | None,
        Flag("the p-value to enter (default: 0.05 / candidate count)", type=float, metavar="P"),
    ] = None
    p_remove: Annotated[
        float | None,
        Flag("the p-value to remove (default: twice --p-enter)", type=float, metavar="P"),
    ] = None
    f_enter: Annotated[float | None, Flag("the minimum F to enter", type=float, metavar="F")] = None
    f_remove: Annotated[float | None, Flag("the minimum F to stay", type=float, metavar="F")] = None
    start: Annotated[Any, Flag("the terms of the initial model", **COLUMN_LIST_ARGUMENT)] = None
    interactions: Annotated[bool, Flag("also test products and squares of selected terms")] = False
    n_candidates: Annotated[
        int | None, Flag("the candidate count before any prior screening", type=int, metavar="M")
    ] = None
    cv: Annotated[
        Any, Flag("the number of folds (default for --criterion cv: 10)", type=int, metavar="K")
    ] = None
    calibrate: Annotated[bool, Flag("use the classical p-values, without calibration")] = True
    permutations: Annotated[
        int | None,
        Flag("estimate the family-wise error rate from B permutations", type=int, metavar="B"),
    ] = None
    rng: Annotated[Any, Flag("the random seed", "--seed", type=int, metavar="SEED")] = None
    threads: Annotated[int | None, Flag("use at most N threads", type=int, metavar="N")] = None
    device: Annotated[
        Any, Flag("multiply on this PyTorch device, such as cuda", metavar="DEVICE")
    ] = None
    progress: Annotated[
        Progress,
        Flag("show a progress bar (default: for long runs on a terminal)", is_negatable=True),
    ] = None


FLAGS: frozendict[str, Flag] = frozendict(
    (name, flag)
    for name, annotation in Options.__annotations__.items()
    for flag in get_args(annotation)
    if isinstance(flag, Flag)
)
"""Maps each option with a command-line flag to its `Flag`."""


class DataOptions(TypedDict, total=False):
    """The options of every function that takes X and y."""

    data: Any
    intercept: bool
    weights: Any
    frequencies: Any
    missing: str
    na_values: Any
    exclude: Any
    groups: Any
    correlation: Any
    time: Any
    threads: int | None
    progress: Progress


class _CovariateOptions(DataOptions, total=False):
    covariates: Any


class _AbsorptionOptions(TypedDict, total=False):
    absorb: Any


class _CalibrationOptions(TypedDict, total=False):
    calibrate: bool


class _SandwichOptions(TypedDict, total=False):
    cov: str | None
    lags: int | None
    clusters: Any


class _PermutationOptions(TypedDict, total=False):
    permutations: int | None
    rng: Any


class _SelectionOptions(_CovariateOptions, total=False):
    criterion: str | None
    min_terms: int | None
    max_terms: int | None


class FitOptions(DataOptions, _AbsorptionOptions, _SandwichOptions, total=False):
    """The options of `ols`."""


class WindowOptions(_CovariateOptions, _AbsorptionOptions, _CalibrationOptions, total=False):
    """The options of `screen_windows`."""

    device: Any


class PairOptions(WindowOptions, _SandwichOptions, total=False):
    """The options of `screen_pairs`."""


class HitOptions(PairOptions, total=False):
    """The options of `screen_hits`."""

    interact: Any


class ScreenOptions(HitOptions, _PermutationOptions, total=False):
    """The options of `screen`."""

    moderated: bool | None


class SubsetOptions(_SelectionOptions, total=False):
    """The options of `best_subset`."""

    each_size: bool


class SearchOptions(
    _SelectionOptions,
    _AbsorptionOptions,
    _SandwichOptions,
    _CalibrationOptions,
    _PermutationOptions,
    total=False,
):
    """The options of `forward`, `backward`, `stepwise` and `resample`."""

    p_enter: float | None
    p_remove: float | None
    f_enter: float | None
    f_remove: float | None
    cv: Any
    n_candidates: int | None
    start: Any
    interactions: bool


_ROBUST_OPTIONS = tuple(_SandwichOptions.__annotations__)
_UNSUPPORTED_REASONS = frozendict(
    dict.fromkeys(
        (("best_subset", name) for name in _ROBUST_OPTIONS),
        "since it compares models by a criterion that has no robust form. Use stepwise",
    )
    | dict.fromkeys(
        (("screen_windows", name) for name in _ROBUST_OPTIONS),
        "since it permutes the classical tests. Use screen_hits with windows, or correlation",
    )
    | {("best_subset", "absorb"): "since it fits every column. Pass the factor in covariates"}
)


def expand_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Replace ``**options: Unpack[...]`` by keyword parameters in the signature of `function`."""
    signature = inspect.signature(function)
    *named_parameters, options_parameter = signature.parameters.values()
    (accepted_options,) = get_args(options_parameter.annotation)
    option_parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(Options, name),
            annotation=annotation,
        )
        for name, annotation in accepted_options.__annotations__.items()
    ]
    signature = signature.replace(parameters=[*named_parameters, *option_parameters])
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def parse_options(function: Any, keywords: Mapping[str, Any]) -> Options:
    """Return `keywords` as `Options`, for a `function` decorated with `expand_signature`.

    Raise ValueError for an option that `function` does not support, and TypeError for any other
    keyword that it does not accept.
    """
    for name in keywords:
        if name in function.__signature__.parameters:
            continue
        if reason := _UNSUPPORTED_REASONS.get((function.__name__, name)):
            raise ValueError(f"{function.__name__} does not support {name}, {reason}.")
        raise TypeError(
            f"{function.__name__}() got an unexpected keyword argument {name!r}. Remove it, or "
            f"use one of its parameters: {', '.join(function.__signature__.parameters)}."
        )
    return Options(**keywords)


def add_option_fields[Class: type](
    options: type, excluded_names: Collection[str]
) -> Callable[[Class], Class]:
    """Return a class decorator that adds a keyword-only field for each key of `options`.

    It must run before `dataclass`. Keys in `excluded_names`, and fields that the class declares,
    are skipped.
    """

    def add_fields(cls: Class) -> Class:
        for name, annotation in options.__annotations__.items():
            if name not in excluded_names and name not in cls.__annotations__:
                cls.__annotations__[name] = annotation
                setattr(cls, name, field(default=getattr(Options, name), kw_only=True))
        return cls

    return add_fields
