"""The base model, and the sums from which screens and searches compute partial F-tests."""

from collections.abc import Callable

import numpy as np

from partialf.arrays import NO_INDICES, Floats, Ints, to_index_array
from partialf.kernels import scores
from partialf.kernels.scores import ColumnGroups, ColumnSums, Scores
from partialf.linalg.factorization import CandidateTests, Factorization
from partialf.linalg.model import allocate_scores
from partialf.linalg.problem import Problem, check_model_width
from partialf.matrix.design_matrix import DesignMatrix
from partialf.matrix.terms import Terms
from partialf.runtime.pool import map_parallel, split_range
from partialf.runtime.sizes import get_block_sizes

NO_GROUPS = ColumnGroups(NO_INDICES, NO_INDICES, NO_INDICES, NO_INDICES, NO_INDICES, np.empty(0))


class CandidateSums:
    """The squared norms and within-term products of the columns' residuals on a model."""

    def __init__(self, X: DesignMatrix, terms: Terms, squares: Floats, tolerances: Floats) -> None:
        self._X = X
        self._terms = terms
        self.sums = ColumnSums(squares, squares.copy(), squares, tolerances, squares == 0)
        self.groups = NO_GROUPS
        if not terms.all_single_column:
            groups = terms.multi_column_terms
            widths = terms.widths[groups]
            product_counts = widths * (widths - 1) // 2
            self.groups = ColumnGroups(
                groups,
                terms.starts[groups],
                widths,
                terms.get_adjustment_counts(groups),
                product_counts.cumsum() - product_counts,
                X.backend.compute_group_products(
                    terms.get_columns(groups), terms.get_bounds(groups)
                ),
            )

    def allocate_workspace(self) -> Floats:
        """Return the workspace of the scoring kernels, sized for the widest term."""
        return np.empty((self._terms.max_width + 1, self._terms.max_width))

    def unshare_reference_norms(self) -> None:
        """Copy `sums.reference_squared_norms` if it is the same array as `sums.squared_norms`."""
        if self.sums.reference_squared_norms is self.sums.squared_norms:
            self.sums = self.sums._replace(reference_squared_norms=self.sums.squared_norms.copy())

    def project_out(self, products: Floats) -> None:
        """Add unit directions to the model, given their `products` (directions, columns) with X."""
        scores.downdate_residual_norms(
            self.sums.residual_squared_norms, self.groups, np.ascontiguousarray(products), 1.0
        )

    def append_candidates(self, other: CandidateSums, X: DesignMatrix, terms: Terms) -> None:
        """Append the sums of `other`. `X` and `terms` describe all candidates afterwards."""
        column_count = len(self.sums.squared_norms)
        offsets = self._terms.count, column_count, 0, 0, len(self.groups.products), 0
        self.groups = ColumnGroups._make(
            np.append(field, other_field + offset)
            for field, other_field, offset in zip(self.groups, other.groups, offsets, strict=True)
        )
        self.sums = ColumnSums._make(map(np.append, self.sums, other.sums, strict=True))
        self._X = X
        self._terms = terms

    def score_terms(self, products: Floats, model: Factorization) -> Scores:
        """Test every term, given the `products` (responses, columns) with the residuals."""
        result = allocate_scores(len(products), self._terms.count)
        inputs = products, self.sums, self.groups, model.baseline

        def score_range(terms: slice) -> None:
            scores.score_terms(*inputs, self.allocate_workspace(), terms.start, terms.stop, result)

        terms_per_task = 4 * get_block_sizes().task_values // len(products)
        map_parallel(score_range, split_range(self._terms.count, terms_per_task))
        return result

    def score_groups(self, terms: Ints, products: Floats, baseline: scores.BaselineFit) -> Scores:
        """Test the multi-column `terms`, given the `products` of only their columns."""
        result = allocate_scores(len(products), len(terms))
        indices = self.groups.terms.searchsorted(terms)
        fields = (field[indices] for field in self.groups[:-1])
        groups = ColumnGroups._make([*fields, self.groups.products])
        workspace = self.allocate_workspace()
        scores.score_groups(products, self.sums, groups, baseline, workspace, result)
        return result

    def recheck_terms(
        self, result: Scores, terms: Ints, project_terms: Callable[[Ints], CandidateTests]
    ) -> list[tuple[Ints, CandidateTests]]:
        """Overwrite the scores of `terms` in `result` by explicit projection, batch by batch."""
        scheduler = self._X.scheduler
        batches = self._terms.split_batches(terms, scheduler.get_batch_width(self._X.row_set.size))
        projections = list(zip(batches, scheduler.map_blocks(project_terms, batches), strict=True))
        for batch, tests in projections:
            result.effect[:, batch] = tests.effect.reshape(len(batch), -1).T
            result.rss[:, batch] = tests.rss.reshape(len(batch), -1).T
            result.df[batch] = tests.df
            result.relative_errors[batch] = tests.relative_error
            result.residual_squared_norms[batch] = tests.residual_norm**2
            columns = self._terms.get_columns(batch)
            # Without parent terms in the projection, its norms are valid for later tests too.
            if len(columns) == len(tests.is_independent):
                self.unshare_reference_norms()
                is_single = self._terms.widths[batch] == 1
                single_columns = self._terms.starts[batch[is_single]]
                squares = tests.residual_norm[is_single] ** 2
                self.sums.residual_squared_norms[single_columns] = squares
                self.sums.reference_squared_norms[single_columns] = squares
                self.sums.aliased[columns] = ~tests.is_independent
        return projections


def fit_base_model(problem: Problem) -> Factorization:
    """Regress the responses on the intercept and the covariates."""
    row_set, columns = problem.row_set, problem.terms.get_columns(problem.covariates)
    check_model_width(len(columns))
    vectors = row_set.unit_constant[None][: row_set.is_centred]
    tolerances = np.zeros(len(vectors))
    if len(columns):
        covariates, covariate_tolerances = problem.read_whitened_columns(columns)
        vectors = np.concatenate((vectors, covariates))
        tolerances = np.append(tolerances, covariate_tolerances)
    model = Factorization(*problem.whiten_responses(), min(len(vectors), row_set.size) + 1)
    model.add_columns(vectors, tolerances)
    return model


def gather_terms(problem: Problem, batch: Ints) -> tuple[Floats, Floats, Ints, Ints]:
    """Read the terms `batch`, each preceded by its parents, for `Factorization.test_candidates`.

    Return the whitened columns, their tolerances, the index at which each term's columns start,
    and the index at which its tested columns start.
    """
    terms, members, last_members = problem.terms, batch, np.arange(len(batch))
    if terms.parents:
        families = [[*terms.parents.get(term, ()), term] for term in batch.tolist()]
        members = to_index_array(term for family in families for term in family)
        last_members = to_index_array(map(len, families)).cumsum() - 1
    bounds = terms.get_bounds(members)
    starts = np.concatenate(([0], bounds[last_members + 1]))
    tested_starts = bounds[last_members] + terms.get_adjustment_counts(batch)
    return *problem.read_whitened_columns(terms.get_columns(members)), starts, tested_starts


def get_product_width(problem: Problem, response_count: int) -> int:
    """Return the number of columns per batch in a product with `response_count` responses."""
    X = problem.X
    return X.scheduler.get_batch_width(response_count if X.cost.is_remote else 1024)
