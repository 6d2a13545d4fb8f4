"""ANOVA tables and tests of linear hypotheses for a fitted model."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from partialf.arrays import Flags, Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.inference import distribution
from partialf.inference.sandwich import MIN_RELATIVE_VARIANCE, EffectCovariance
from partialf.inference.solution import Solution
from partialf.linalg.model import Model
from partialf.results.table import Printable, Table, format_pvalue, to_object_array


class SingularCovarianceError(ParameterError):
    """The sandwich covariance of the tested effects is singular."""


@dataclass(frozen=True, repr=False)
class FTest(Printable):
    """The result of an F-test.

    Attributes
    ----------
    f : float
        The F statistic.
    df_num, df_resid : int or float
        The numerator and denominator degrees of freedom.
    pvalue, log10_pvalue : float
        The p-value, and its base-10 logarithm, which is finite even if `pvalue` underflows.
    """

    f: float
    df_num: int
    df_resid: float
    pvalue: float
    log10_pvalue: float
    _note: str = field(default="", compare=False)

    def _build_sections(self) -> list[str | Table]:
        pvalue = format_pvalue(self.pvalue, self.log10_pvalue)
        line = f"F = {self.f:.6g} on {self.df_num} and {self.df_resid:.10g} df, p = {pvalue}"
        return [f"{line}\n{self._note}".strip()]


def compute_test_columns(extra_ss: Any, df_num: Any, rss: Any, df_resid: Any) -> dict[str, Any]:
    """Return the table columns `f`, `pvalue` and `log10_pvalue` for extra sums of squares."""
    f = distribution.compute_f_statistic(np.sqrt(extra_ss), df_num, rss, df_resid)
    return {
        "f": f,
        "pvalue": distribution.compute_pvalue(f, df_num, df_resid),
        "log10_pvalue": distribution.compute_log10_pvalue(f, df_num, df_resid),
    }


def compute_f_test(extra_ss: float, df_num: int, rss: float, df_resid: float) -> FTest:
    columns = compute_test_columns(extra_ss, df_num, rss, df_resid)
    statistics = {name: float(value) for name, value in columns.items()}
    return FTest(df_num=df_num, df_resid=df_resid, _note="", **statistics)


def compute_sequential_sums(model: Model) -> tuple[Floats, Ints]:
    """Return type 1 sums of squares and df: each term given the preceding terms."""
    start = int(model.has_intercept)
    column_terms = model.terms.column_terms[model.basis_columns[start:]]
    effects = model.effects[start:]
    if model.rss == 0:
        effects = np.where(np.abs(effects) > model.tolerance, effects, 0.0)
    sums = np.bincount(column_terms, effects**2, model.terms.count).astype(float)
    df = np.bincount(column_terms, None, model.terms.count)
    return sums[model.term_indices], df[model.term_indices]


def compute_partial_sums(model: Model) -> tuple[Floats, Ints]:
    """Return type 3 sums of squares and df: each term given all other terms."""
    tests = model.test_drops()
    return tests.effect**2, tests.df


def compute_marginal_sums(model: Model) -> tuple[Floats, Ints]:
    """Return type 2 sums of squares and df: each term given all terms that do not contain it."""
    sums, df = compute_partial_sums(model)
    for index, term in enumerate(model.term_indices):
        interactions = set(model.terms.children.get(term, ())).intersection(model.term_indices)
        if interactions:
            reduced_model = model.copy()
            for interaction in interactions:
                reduced_model.drop_term(interaction)
            sums[index], df[index] = reduced_model.drop_term(term)
    return sums, df


def compute_robust_columns(
    solution: Solution, covariance: EffectCovariance, df: Ints, anova_type: int
) -> dict[str, Any]:
    """Return the columns of type 2 or 3 Wald tests, with NaN where the covariance is singular.

    As in R's ``car::Anova``, the type 2 statistic is the joint Wald statistic of the term and its
    interactions, minus the Wald statistic of the interactions.
    """
    model = solution.model

    def compute_wald_statistic(terms: list[int]) -> float:
        test = test_terms(solution, terms, covariance)
        return test.f * test.df_num if test.df_num else 0.0

    statistics = np.full(len(df), np.nan)
    for index, term in enumerate(model.term_indices):
        children = model.terms.children.get(term, ()) if anova_type == 2 else ()
        interactions = [child for child in children if child in model.term_indices]
        with suppress(SingularCovarianceError):
            joint_statistic = compute_wald_statistic([term, *interactions])
            statistics[index] = max(joint_statistic - compute_wald_statistic(interactions), 0.0)
    return compute_test_columns(statistics, df, covariance.df, covariance.df)


def build_anova_table(
    labels: Sequence[Hashable],
    sums: Floats,
    df: Ints,
    solution: Solution,
    test_columns: dict[str, Any],
    note: str,
) -> Table:
    """Return a table with one row per term, followed by the residual row."""
    sums = np.append(sums, solution.model.rss)
    df = np.append(df, solution.df_resid)
    return Table(
        {
            "term": to_object_array([*labels, "Residual"]),
            "df": df,
            "ss": sums,
            "ms": sums / np.where(df, df, np.nan),
            **{name: np.append(values, np.nan) for name, values in test_columns.items()},
        },
        note,
    )


def test_terms(solution: Solution, terms: list[int], covariance: EffectCovariance) -> FTest:
    """Test that the coefficients of `terms` are all zero."""
    full_model = solution.model
    reduced_model = solution.drop_terms(terms).model
    reduced_basis = full_model.factorization.basis @ reduced_model.factorization.basis.T
    complement = np.linalg.qr(reduced_basis, mode="complete")[0][:, reduced_model.rank :]
    return _compute_wald_test(solution, complement, full_model.effects @ complement, covariance)


def test_all_terms(solution: Solution, covariance: EffectCovariance) -> FTest:
    """Test the model against a constant. The result is NaN if the covariance is singular."""
    model = solution.model
    constant = model.factorization.basis[:, : int(model.has_constant)]
    complement = np.linalg.qr(constant, mode="complete")[0][:, constant.shape[1] :]
    try:
        return _compute_wald_test(solution, complement, model.effects @ complement, covariance)
    except SingularCovarianceError:
        return FTest(np.nan, complement.shape[1], covariance.df, np.nan, np.nan)


def parse_constraints(
    R: Any, q: Any, names: list[Hashable], is_aliased: Flags
) -> tuple[Floats, Floats]:
    """Validate the hypothesis ``R @ coef == q``, and remove the aliased columns from `R`."""
    R = np.atleast_2d(np.asarray(R, np.float64))
    q = np.zeros(len(R)) if q is None else np.asarray(q, np.float64).ravel()
    if R.shape[1:] != is_aliased.shape or len(q) not in (1, len(R)):
        raise ValueError(
            f"R must have a column for each of the {len(is_aliased)} coefficients, intercept "
            f"first, and q must have a value for each row of R; got shapes {R.shape} and "
            f"{q.shape}. Order the columns of R as the rows of the coefficients table."
        )
    for name, values in (("R", R), ("q", q)):
        if not np.isfinite(values).all():
            raise ValueError(
                f"{name} must be finite; got {values[~np.isfinite(values)][0]}. Replace that "
                "element with a finite number."
            )
    invalid_columns = np.flatnonzero(is_aliased & R.any(axis=0))
    if len(invalid_columns):
        index = invalid_columns[0]
        raise ValueError(
            f"R must be zero for aliased coefficients, but column {index} ({names[index]!r}) is "
            "aliased and nonzero. Set that column of R to zero."
        )
    return R[:, ~is_aliased], np.resize(q, len(R))


def test_constraints(
    solution: Solution, R: Floats, q: Floats, covariance: EffectCovariance
) -> FTest:
    """Test ``R @ coef == q``, where `R` has one column per basis column."""
    contrasts = solution.covariance_factor @ R.T
    norms = np.linalg.norm(contrasts, axis=0)
    norms[norms == 0] = 1.0
    U, singular_values, Vt = np.linalg.svd(contrasts / norms, full_matrices=False)
    rank = int(np.count_nonzero(singular_values > 1e-12))
    Vt = Vt[:rank]
    scaled_q = q / norms
    if np.linalg.norm(scaled_q - Vt.T @ (Vt @ scaled_q)) > 1e-8 * np.linalg.norm(scaled_q):
        raise ValueError(
            f"R @ coef == q has no solution: R has {len(R)} rows but rank {rank}, and q is "
            "inconsistent with its dependent rows. Remove the redundant rows of R and q."
        )
    deviations = Vt @ ((R @ solution.coef - q) / norms) / singular_values[:rank]
    return _compute_wald_test(solution, U[:, :rank], deviations, covariance)


def _compute_wald_test(
    solution: Solution, directions: Floats, deviations: Floats, covariance: EffectCovariance
) -> FTest:
    """Test `deviations` (df,) of the effects along orthonormal `directions` (rank, df)."""
    df = len(deviations)
    model = solution.model
    if covariance.meat is None or not df:
        extra_ss = float(deviations @ deviations)
        if model.rss == 0 and extra_ss <= model.tolerance**2:
            extra_ss = 0.0
        return compute_f_test(extra_ss, df, model.rss, covariance.df)
    is_clustered = covariance.kind == "CR1"
    if is_clustered and df > covariance.df:
        raise SingularCovarianceError(
            t"A test on {df} df requires at least {df + 1} clusters, but {Option('clusters')} has "
            t"{covariance.df + 1}. Test fewer terms."
        )
    eigenvalues, eigenvectors = np.linalg.eigh(directions.T @ covariance.meat @ directions)
    if eigenvalues[0] <= MIN_RELATIVE_VARIANCE * max(eigenvalues[-1], solution.residual_variance):
        if covariance.is_two_way:
            raise SingularCovarianceError(
                t"The two-way covariance is not positive definite for this test (its smallest "
                t"eigenvalue is {eigenvalues[0]:.3g}), which is common with few clusters. Test "
                t"fewer terms, or pass one dimension as {Option('clusters')}."
            )
        unit = "cluster" if is_clustered else "row"
        option = Option("clusters" if is_clustered else "cov")
        raise SingularCovarianceError(
            t"The {covariance.kind} covariance is singular for this test, because the estimates "
            t"depend on {unit}s that are fitted exactly, such as the only {unit} of a factor "
            t"level. Merge such levels, or remove {option}."
        )
    statistic = float((deviations @ eigenvectors) ** 2 @ (1 / eigenvalues))
    return compute_f_test(statistic, df, covariance.df, covariance.df)
