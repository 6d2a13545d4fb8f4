"""The execution context that adds column and response labels to errors."""

from collections.abc import Callable
from typing import Any, NoReturn

from partialf.errors import Option, ParameterError
from partialf.linalg.problem import NonFiniteValueError
from partialf.runtime.pool import ProgressReporter
from partialf.screening.planner import NothingToExplainError
from partialf.sources.allocation import AllocationContext


class LabellingContext(AllocationContext):
    """Replaces the typed errors of label-free code by errors that name the column or response."""

    def __init__(
        self,
        threads: int | None,
        element_count: int,
        progress: ProgressReporter | None,
        raise_non_finite_error: Callable[[], NoReturn],
        describe_response: Callable[[int], str],
    ) -> None:
        super().__init__(threads, element_count, progress)
        self._raise_non_finite_error = raise_non_finite_error
        self._describe_response = describe_response

    def __exit__(self, *exception_info: Any) -> None:
        error = exception_info[1]
        try:
            if isinstance(error, NonFiniteValueError):
                self._raise_non_finite_error()
            if isinstance(error, NothingToExplainError):
                response = self._describe_response(0)
                if error.args[0]:
                    raise ValueError(
                        f"{response} is constant, so it has no variance to explain; got 1 distinct "
                        "value. Pass a y with at least 2 distinct values."
                    ) from None
                raise ParameterError(
                    t"{response} is fitted perfectly by the covariates, so it has no residual "
                    t"variance to explain. Remove terms from {Option('covariates')}."
                ) from None
        finally:
            super().__exit__(*exception_info)
