"""Exact best-subset search by branch and bound.

`kernels.subsets` requires well-conditioned candidates. This module branches on collinear terms
until each subproblem meets that requirement.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np

from partialf.arrays import Flags, Floats, Ints, to_index_array
from partialf.inference.criteria import Criteria
from partialf.kernels import subsets
from partialf.kernels.subsets import IMPROVEMENT_RATIO, BestModels, SubsetTree, TraversalState
from partialf.linalg.model import Model
from partialf.runtime.pool import map_parallel, report_progress
from partialf.runtime.sizes import get_block_sizes

# The kernel uses (XᵀX)⁻¹, whose relative error is proportional to the largest variance inflation.
_MAX_VARIANCE_INFLATION = 1e6
# Traversals exchange bounds after fixed node counts, so results are independent of thread timing.
_MAX_TRAVERSALS = 8
_MAX_NODE_BUDGET = 100_000


class Subset(NamedTuple):
    """The sorted `terms` of a model without the covariates, and its `rss` and `rank`."""

    terms: list[int]
    rss: float
    rank: int


class Objective(NamedTuple):
    """The score ``rss * scale[size, rank] + offset[size, rank]``, minimised in each `bucket[size]`.

    The size excludes covariates.
    """

    scale: Floats
    offset: Floats
    bucket: Ints


class _Traversal(NamedTuple):
    """A paused depth-first traversal, which ends when `depth` falls below `root_depth`."""

    state: TraversalState
    root_depth: int
    depth: int


type _Subproblem = tuple[Model, list[int]]
"""A model, and the candidate terms that may extend it."""


def build_objective(
    criterion: str | None,
    criteria: Criteria,
    absorbed_rank: int,
    max_rank: int,
    allowed_sizes: range,
    typical_rss: float,
) -> Objective:
    """Return scores that order models by `criterion`, or with None by RSS within each size."""
    size, rank = np.ogrid[
        : criteria.candidate_count + 1, absorbed_rank : absorbed_rank + max_rank + 1
    ]
    scale = np.ones((len(size), max_rank + 1))
    offset = np.zeros(scale.shape)
    bucket = size[:, 0].copy()
    if criterion is not None:
        bucket[:] = 0
        with np.errstate(all="ignore"):
            loss = criteria.compute_loss(criterion, typical_rss, rank, size)
            if criterion in ("cp", "adj_r2"):
                zero_rss_loss = criteria.compute_loss(criterion, 0.0, rank, size)
                scale *= (loss - zero_rss_loss) / typical_rss
                offset += zero_rss_loss - np.nanmin(zero_rss_loss)
            else:
                scale *= np.exp((loss - loss.min()) / criteria.n_obs)
        scale *= 1 + 1e-10 * size  # This breaks ties against terms that add no rank.
    is_allowed_size = (size >= allowed_sizes.start) & (size < allowed_sizes.stop)
    scale[~(is_allowed_size & (rank < criteria.n_obs))] = np.inf
    return Objective(scale, offset, bucket)


class BranchAndBound:
    """Minimises `objective` in each bucket, over the models that extend `base_model`.

    The `incumbent_model` model provides the initial bound.
    """

    def __init__(self, base_model: Model, objective: Objective, incumbent_model: Model) -> None:
        self._base_model = base_model
        self._objective = objective
        self._covariate_count = len(base_model.term_indices)
        self._terms = base_model.terms
        total_squares = base_model.compute_total_squares(base_model.has_intercept)
        self._min_rss = max(1e-26 * total_squares, 4 * base_model.tolerance**2)
        self._node_count = 0
        self._best_scores = np.full(len(objective.bucket), np.inf)
        self._best_subsets: dict[int, Subset] = {}
        self._update_best(incumbent_model.term_indices, incumbent_model.rss, incumbent_model.rank)

    def find_best_subsets(self, candidates: Ints) -> list[Subset]:
        """Return the best subset of `candidates` in each non-empty bucket, in bucket order."""
        stack: list[_Subproblem] = [(self._base_model, candidates.tolist())]
        while stack:
            stack += self._solve_subproblem(*stack.pop())
        return [subset for _, subset in sorted(self._best_subsets.items())]

    def _solve_subproblem(self, model: Model, candidates: list[int]) -> list[_Subproblem]:
        """Search the extensions of `model` by `candidates`, or return two smaller subproblems."""
        self._node_count += 1
        report_progress(self._node_count, None, "models")
        self._update_best(model.term_indices, model.rss, model.rank)
        if not candidates:
            return []
        columns = self._terms.get_columns(to_index_array(candidates))
        starts = self._terms.get_bounds(to_index_array(candidates))
        vectors = model.coordinates.get_vectors(columns)
        tolerances = model.coordinates.tolerances[columns]
        adds_rank = model.factorization.test_candidates(vectors, tolerances, starts).is_independent
        full_qr = model.factorization.copy()
        is_independent = full_qr.add_columns(vectors[adds_rank], tolerances[adds_rank])
        full_rss = 0.0 if full_qr.is_perfect_fit[0] else float(full_qr.norms[0] ** 2)
        size = len(model.term_indices) - self._covariate_count
        reachable_sizes = np.arange(size + 1, size + len(candidates) + 1)
        if not self._is_improvement(full_rss, reachable_sizes, model.rank).any():
            return []

        added_slice = slice(model.rank, full_qr.rank)
        R = full_qr.R[added_slice, added_slice]
        T = full_qr.T[added_slice, added_slice]
        inflation = (R**2).sum(axis=0) * (T**2).sum(axis=0)
        if not is_independent.all():
            aliased_vector = vectors[adds_rank][is_independent.argmin()]
            coefficients = full_qr.basis[model.rank :] @ aliased_vector @ T
            contributions = np.abs(coefficients) * np.linalg.norm(R, axis=0)
            is_collinear = contributions >= 1e-3 * contributions.max()
        elif not inflation.max(initial=1) <= _MAX_VARIANCE_INFLATION:
            is_collinear = inflation >= 0.99 * inflation.max()
        else:
            self._update_best(model.term_indices + candidates, full_rss, full_qr.rank)
            starts = np.append(0, adds_rank.cumsum())[starts]
            coefficients = full_qr.effects[0, added_slice] @ T
            inverse_gram = T.T @ T
            if not len(T):  # The kernel requires one column, even if it belongs to no term.
                inverse_gram = np.ones((1, 1))
                coefficients = np.zeros(1)
            tree = self._build_tree(model, candidates, starts, inverse_gram)
            root = _create_root_state(tree, coefficients, full_qr.norms.item() ** 2)
            self._traverse_tree(model, candidates, tree, root)
            return []
        column_terms = self._terms.column_terms[columns[adds_rank]]
        collinear_term = int(column_terms[is_independent][is_collinear].min())
        return self._branch_on_term(model, candidates, collinear_term)

    def _branch_on_term(self, model: Model, candidates: list[int], term: int) -> list[_Subproblem]:
        """Return the two subproblems that exclude and include `term`."""
        excluded_terms = {term, *self._terms.children.get(term, ())}
        included_terms = {term, *self._terms.parents.get(term, ())}.intersection(candidates)
        extended_model = model.copy()
        for member in sorted(included_terms):
            extended_model.add_term(member)
        return [
            (model, [candidate for candidate in candidates if candidate not in excluded_terms]),
            (
                extended_model,
                [candidate for candidate in candidates if candidate not in included_terms],
            ),
        ]

    def _compute_score(self, rss: float, size: Ints | int, rank: int) -> Floats:
        scale, offset, _ = self._objective
        return np.asarray(max(rss, self._min_rss) * scale[size, rank] + offset[size, rank])

    def _is_improvement(self, rss: float, size: Ints | int, rank: int) -> Flags:
        best_score = self._best_scores[self._objective.bucket[size]]
        return np.asarray(self._compute_score(rss, size, rank) < best_score * IMPROVEMENT_RATIO)

    def _update_best(self, members: list[int], rss: float, rank: int) -> None:
        """Record the model of `members` if it improves on the best score of its bucket."""
        terms = members[self._covariate_count :]
        if self._is_improvement(rss, len(terms), rank):
            bucket = int(self._objective.bucket[len(terms)])
            self._best_scores[bucket] = self._compute_score(rss, len(terms), rank)
            self._best_subsets[bucket] = Subset(sorted(terms), rss, rank)

    def _build_tree(
        self, model: Model, candidates: list[int], starts: Ints, inverse_gram: Floats
    ) -> SubsetTree:
        """Return the kernel's description of the extensions of `model` by `candidates`."""
        size = len(model.term_indices) - self._covariate_count
        scales = np.sqrt(inverse_gram.diagonal())
        max_eigenvalue = np.linalg.eigvalsh(inverse_gram / scales / scales[:, None])[-1]
        index_by_term = {term: index for index, term in enumerate(candidates)}
        edges = [
            (index_by_term[parent], index_by_term[term])
            for term in candidates
            for parent in self._terms.parents.get(term, ())
            if parent in index_by_term
        ]
        return SubsetTree(
            inverse_gram,
            1 / (max_eigenvalue * inverse_gram.diagonal()),
            starts,
            np.array(edges, np.int64).reshape(-1, 2),
            self._objective.scale[size:, model.rank :].copy(),
            self._objective.offset[size:, model.rank :].copy(),
            self._objective.bucket[size:],
            self._min_rss,
        )

    def _traverse_tree(
        self, model: Model, candidates: list[int], tree: SubsetTree, root: TraversalState
    ) -> None:
        """Search `tree` in parallel rounds, merging the best models after each round."""
        traversals = [_Traversal(root, 0, -1)]
        node_budget = get_block_sizes().initial_subset_budget
        bucket_count = len(self._best_scores)

        def resume_traversal(traversal: _Traversal) -> tuple[BestModels, int, int]:
            best_models = BestModels(
                self._best_scores.copy(),
                np.empty(bucket_count),
                np.empty(bucket_count, np.int64),
                np.empty((bucket_count, len(candidates)), np.bool_),
            )
            return best_models, *subsets.search_subtree(tree, *traversal, node_budget, best_models)

        while traversals:
            outputs = map_parallel(resume_traversal, traversals)
            unfinished_traversals = []
            for traversal, (best_models, depth, node_count) in zip(
                traversals, outputs, strict=True
            ):
                self._node_count += node_count
                for bucket in (best_models.score < self._best_scores).nonzero()[0]:
                    terms = to_index_array(candidates)[~best_models.dropped[bucket]].tolist()
                    rss = (
                        float(best_models.rss[bucket])
                        if best_models.rss[bucket] > self._min_rss
                        else 0.0
                    )
                    rank = model.rank + int(best_models.rank[bucket])
                    self._update_best(model.term_indices + terms, rss, rank)
                if depth >= traversal.root_depth:
                    unfinished_traversals.append(traversal._replace(depth=depth))
            traversals = unfinished_traversals
            _split_traversals(traversals)
            node_budget = min(node_budget + node_budget // 4, _MAX_NODE_BUDGET)
            report_progress(self._node_count, None, "models")


def _create_root_state(tree: SubsetTree, coefficients: Floats, rss: float) -> TraversalState:
    """Return the state of a traversal at the model of all candidates."""
    term_count = len(tree.starts) - 1
    column_count = len(tree.V)
    max_width = max(int(np.diff(tree.starts).max()), 1)
    state = TraversalState(
        np.full(term_count + 1, rss),
        np.tile(coefficients, (term_count + 1, 1)),
        np.zeros((term_count + 1, max_width, column_count)),
        np.tile(np.arange(term_count), (term_count + 1, 1)),
        np.zeros((term_count + 1, 3, term_count)),
        np.tile([term_count, 0, tree.starts[-1], 0], (term_count + 1, 1)),
        np.zeros((column_count + 1, column_count)),
        np.empty(term_count + 1),
        np.empty((max_width + 1, max_width)),
        np.empty(term_count, np.int64),
    )
    for offset in range(max_width):
        state.bands[0, offset, : column_count - offset] = tree.V.diagonal(offset)
    return state


def _split_traversals(traversals: list[_Traversal]) -> None:
    """Extend `traversals` in place, by moving the deepest traversal's root level to a copy."""
    while 0 < len(traversals) < _MAX_TRAVERSALS:
        heights = [traversal.depth - traversal.root_depth for traversal in traversals]
        index = heights.index(max(heights))
        state, root_depth, depth = traversals[index]
        if root_depth == depth:
            return
        traversals[index] = _Traversal(state, root_depth + 1, depth)
        if state.node_state[root_depth, subsets.NEXT_CHILD] >= 0:
            traversals.append(_Traversal(deepcopy(state), root_depth, root_depth))
