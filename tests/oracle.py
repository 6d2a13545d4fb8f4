"""Reference implementations that refit every model with SciPy, and random problem generators."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from scipy import linalg, stats

from partialf.runtime.sizes import BlockSizes, use_block_sizes

SEEDS = st.integers(0, 2**32 - 1)


def compute_rss_and_rank(X, y, weights=None, intercept=True):
    """Return (rss, rank) of the weighted least squares fit of `y` on `X`, computed by SVD."""
    sqrt_weights = np.ones(len(y)) if weights is None else np.sqrt(weights)
    design = np.column_stack([np.ones((len(y), int(intercept))), X]) * sqrt_weights[:, None]
    basis = linalg.orth(design, rcond=1e-10) if design.size else design
    residual = y * sqrt_weights - basis @ (basis.T @ (y * sqrt_weights))
    return residual @ residual, basis.shape[1]


@dataclass
class Problem:
    """A regression problem in which `groups` maps each column of `X` to its term index."""

    X: np.ndarray
    y: np.ndarray
    groups: np.ndarray
    weights: np.ndarray | None
    intercept: bool
    covariates: list

    @property
    def options(self):
        is_ungrouped = len(set(self.groups)) == len(self.groups)
        return {
            "groups": None if is_ungrouped else self.groups,
            "weights": self.weights,
            "intercept": self.intercept,
            "covariates": self.covariates or None,
        }

    @property
    def candidates(self):
        return [index for index in range(self.groups.max() + 1) if index not in self.covariates]

    def refit_terms(self, terms):
        columns = np.isin(self.groups, [*self.covariates, *terms])
        return compute_rss_and_rank(self.X[:, columns], self.y, self.weights, self.intercept)

    def test_term(self, terms, term):
        """Return (F, df_num, df_resid, ln p) for adding `term` to the model with `terms`."""
        (reduced_rss, reduced_rank), (full_rss, full_rank) = (
            self.refit_terms(terms),
            self.refit_terms([*terms, term]),
        )
        df_num, df_resid = full_rank - reduced_rank, len(self.y) - full_rank
        if df_num == 0 or df_resid == 0:
            return np.nan, df_num, df_resid, np.nan
        f_statistic = (reduced_rss - full_rss) / df_num / (full_rss / df_resid)
        return f_statistic, df_num, df_resid, stats.f.logsf(f_statistic, df_num, df_resid)


def make_problem(seed, rows, columns, is_grouped, is_weighted, intercept, copies, covariates):
    """Return a `Problem` with correlated columns and up to `covariates` covariate terms."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    X[:, 1:] += rng.uniform(0, 1.5) * X[:, :-1].copy()
    X += rng.standard_normal(columns) * intercept
    for _ in range(copies if columns > 2 else 0):
        target, first_column, second_column = rng.choice(columns, 3, replace=False)
        aliases = [
            X[:, first_column],
            -2 * X[:, first_column],
            X[:, first_column] + X[:, second_column],
            0 * X[:, first_column],
        ]
        X[:, target] = aliases[rng.integers(4)]
    y = X @ (rng.standard_normal(columns) * (rng.random(columns) < 0.4)) + rng.standard_normal(rows)
    groups = np.arange(columns)
    if is_grouped:
        groups = np.append(0, (rng.random(columns - 1) < 0.6).cumsum())
    term_count = groups.max() + 1
    covariate_terms = rng.choice(
        term_count, min(covariates, term_count - 1), replace=False
    ).tolist()
    covariate_terms = covariate_terms if np.isin(groups, covariate_terms).sum() < rows - 4 else []
    return Problem(
        X, y, groups, rng.uniform(0.2, 5, rows) if is_weighted else None, intercept, covariate_terms
    )


def generate_problems(rows=(16, 60), columns=(1, 12), copies=2):
    """Return a Hypothesis strategy for `Problem`; `rows` and `columns` are inclusive ranges."""
    return st.builds(
        make_problem,
        SEEDS,
        st.integers(*rows),
        st.integers(*columns),
        st.booleans(),
        st.booleans(),
        st.sampled_from([True, True, False]),
        st.integers(0, copies),
        st.integers(0, 2),
    )


def find_first_minimum(scores):
    """Return the first key of `scores` whose value equals the minimum, to a tolerance of 1e-9."""
    min_score = min(scores.values())
    return next(
        key for key, score in scores.items() if score <= min_score + 1e-9 * (1 + abs(min_score))
    )


def run_reference_search(problem, method, p_enter, p_remove, max_terms=np.inf):
    """Return the steps of search `method` as (action, term, F, df_num), refitting every model."""
    selected_terms = problem.candidates if method == "backward" else []
    steps, visited_models = [], []
    while True:
        visited_models.append(set(selected_terms))
        move = None
        if method != "forward" and selected_terms:
            tests = {
                index: problem.test_term(set(selected_terms) - {index}, index)
                for index in sorted(selected_terms, reverse=True)
            }
            term = find_first_minimum(
                {index: -test[3] if test[1] else -1 for index, test in tests.items()}
            )
            if not tests[term][3] <= np.log(p_remove):
                move = "drop", term, *tests[term][:2]
        if move is None and method != "backward" and len(selected_terms) < max_terms:
            tests = {
                index: problem.test_term(selected_terms, index)
                for index in problem.candidates
                if index not in selected_terms
            }
            scores = {index: test[3] for index, test in tests.items() if not np.isnan(test[3])}
            if scores and scores[term := find_first_minimum(scores)] <= np.log(p_enter):
                move = "add", term, *tests[term][:2]
        if move is None or set(selected_terms) ^ {move[1]} in visited_models:
            return steps
        steps.append(move)
        selected_terms = (
            [*selected_terms, move[1]]
            if move[0] == "add"
            else [index for index in selected_terms if index != move[1]]
        )


SMALL_BLOCKS = BlockSizes(
    tile_elements=64,
    blas_block_length=4,
    task_elements=32,
    task_values=3,
    max_copied_elements=0,
    long_column_rows=30,
    max_fused_vectors=3,
    min_simd_columns=2,
    max_small_design_columns=8,
    response_batch_size=3,
    min_tabulated_values=4,
    max_narrow_factor_columns=3,
    max_gram_columns=0,
    min_lookahead_rows=0,
    lookahead_columns=3,
    max_lookahead_columns=7,
    pilot_rows=20,
    operations_between_pauses=400,
    initial_subset_budget=4,
)


@contextmanager
def apply_small_blocks(is_enabled=True):
    """If `is_enabled`, apply SMALL_BLOCKS so small inputs run tiled, threaded, look-ahead code."""
    with use_block_sizes(SMALL_BLOCKS) if is_enabled else nullcontext():
        yield


def make_sparse_regression(rows, columns, true_count=5, seed=0):
    """Return (X, y): adjacent columns of X are correlated; y depends on `true_count` columns."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    X[:, 1:] += 0.7 * X[:, :-1].copy()
    true_columns = rng.choice(columns, true_count, replace=False)
    return X, X[:, true_columns] @ rng.uniform(0.5, 2, true_count) + rng.standard_normal(rows)
