"""Random problems with combinations of options, solved by explicit generalised least squares."""

from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import partialf as pf
from partialf.runtime.sizes import get_block_sizes
from tests.genotypes import draw_genotypes
from tests.input_formats import restrict_values
from tests.oracle import compute_rss_and_rank

ROW_COUNT = 70
COLUMN_COUNT = 9
PVALUE_THRESHOLD = 0.5
MAX_TERMS = 4
MAX_REESTIMATES = 8
CORRELATION_MODELS = ("AR", "RandomIntercept", "Kinship")
# Unnamed covariates are labelled with the indices that follow the columns of X.
NUMERIC_COVARIATE = COLUMN_COUNT
FACTOR_COVARIATE = COLUMN_COUNT + 1


class Case:
    """A random problem, its options, and a reference implementation with dense matrices.

    A term is a tuple of variable labels: one for a main effect, and two for a product.
    """

    def __init__(
        self, seed, input_format, error_model, missing, weight_option, has_factor, has_exposure
    ):
        self.input_format = input_format
        self.error_model = error_model
        self.missing = missing
        self.weight_option = weight_option
        rng = np.random.default_rng(seed)
        counts = draw_genotypes(
            rng, ROW_COUNT, COLUMN_COUNT, 0.0 if missing == "raise" else 0.04, 0.35
        )
        self.X = restrict_values(counts, input_format)
        self.candidate_columns = range(COLUMN_COUNT)
        covariate, self.exposure = rng.standard_normal((2, ROW_COUNT))
        self.clusters = np.arange(ROW_COUNT) // 5
        levels = rng.permutation(ROW_COUNT) % (5 if has_factor else 1)
        self.weights = rng.integers(1, 4, ROW_COUNT) if weight_option else np.ones(ROW_COUNT, int)
        self.kinship = np.corrcoef(rng.standard_normal((ROW_COUNT, 20)))
        signal = np.nan_to_num(self.X[:, 2]) * 2 + covariate + levels
        noise = rng.standard_normal(ROW_COUNT) + rng.standard_normal(ROW_COUNT)[self.clusters]
        self.y = signal + noise

        self.options = {"missing": missing, "covariates": [covariate]}
        self.variables = {NUMERIC_COVARIATE: covariate[:, None]}
        if has_factor:
            self.options["covariates"].append(pd.Categorical(levels))
            self.variables[FACTOR_COVARIATE] = levels[:, None] == np.arange(1, 5)
        if has_exposure:
            self.options["interact"] = self.exposure
            self.variables["exposure"] = self.exposure[:, None]
        self.base_terms = [(label,) for label in self.variables]
        self.variables |= {j: self.read_column(j)[:, None] for j in range(COLUMN_COUNT)}
        if weight_option:
            self.options[weight_option] = self.weights
        self.options |= self.build_error_options()

    def build_error_options(self):
        match self.error_model:
            case "AR":
                return {"correlation": pf.AR(1)}
            case "RandomIntercept":
                return {"correlation": pf.RandomIntercept(self.clusters)}
            case "Kinship":
                return {"correlation": pf.Kinship(self.kinship)}
            case "clusters":
                return {"clusters": self.clusters}
        return {"cov": self.error_model} if self.error_model else {}

    @property
    def expected_error(self):
        """The pattern of the error for an unsupported combination of options, or None."""
        if self.error_model in CORRELATION_MODELS and self.missing == "pairwise":
            return "same rows in every test"
        if self.error_model in ("AR", "Kinship") and self.weight_option == "frequencies":
            return "correlation=.* cannot be combined with frequencies"
        return None

    def read_column(self, column):
        """Return a column of X, imputed with its weighted mean under `missing="mean"`."""
        x = self.X[:, column].copy()
        if self.missing == "mean":
            is_observed = ~np.isnan(x)
            x[~is_observed] = np.average(x[is_observed], weights=self.weights[is_observed])
        return x

    def build_term_columns(self, term):
        columns = self.variables[term[0]]
        return columns * self.variables[term[1]] if len(term) == 2 else columns

    def build_covariance(self, parameter, rows, sqrt_weights):
        """Return the covariance of the weighted errors, up to a scale factor.

        `parameter` is the AR coefficient, or the random effect's fraction of the variance.
        """
        if self.error_model == "AR":
            return linalg.toeplitz(parameter**rows)
        is_same_cluster = self.clusters == self.clusters[:, None]
        effect = self.kinship if self.error_model == "Kinship" else is_same_cluster
        effect = effect[np.ix_(rows, rows)] * np.outer(sqrt_weights, sqrt_weights)
        return parameter * effect + (1 - parameter) * np.eye(len(rows))

    def whiten_model(self, terms, parameter):
        """Return the whitened design and response, their row indices, and ln det covariance."""
        blocks = map(self.build_term_columns, [*self.base_terms, *terms])
        data = np.column_stack([np.ones(ROW_COUNT), *blocks, self.y])
        rows = np.flatnonzero(~np.isnan(data).any(axis=1))
        if self.weight_option == "frequencies":
            rows = rows.repeat(self.weights[rows])
        sqrt_weights = np.ones(len(rows))
        if self.weight_option == "weights":
            sqrt_weights = np.sqrt(self.weights[rows])
        data = data[rows] * sqrt_weights[:, None]
        log_determinant = 0.0
        if parameter is not None:
            L = linalg.cholesky(self.build_covariance(parameter, rows, sqrt_weights), lower=True)
            data = linalg.solve_triangular(L, data, lower=True)
            log_determinant = 2 * np.log(L.diagonal()).sum()
        return data[:, :-1], data[:, -1], rows, log_determinant

    def estimate_parameter(self, terms):
        """Return the REML estimate for a model with `terms`, or None for independent errors."""
        if self.error_model not in CORRELATION_MODELS:
            return None

        def compute_deviance(parameter):
            A, y, _, log_determinant = self.whiten_model(terms, parameter)
            rss, rank = compute_rss_and_rank(A, y, intercept=False)
            log_gram_determinant = 2 * np.log(linalg.svdvals(A)[:rank]).sum()
            return log_determinant + log_gram_determinant + (len(y) - rank) * np.log(rss)

        # The deviance can have several local minima, so a grid selects the bracket.
        grid = np.linspace(-0.999 if self.error_model == "AR" else 0, 0.999, 12)
        index = np.argmin([compute_deviance(parameter) for parameter in grid])
        bounds = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
        return optimize.minimize_scalar(compute_deviance, bounds=bounds, options={"xatol": 1e-7}).x

    def verify_parameter(self, result, expected):
        """Assert that the estimate in `result` equals `expected`, and return the estimate.

        An optimiser locates the minimum to fewer digits than the comparisons of F require, so
        those use the verified estimate.
        """
        if expected is None:
            assert result.correlation is None
            return None
        actual = (
            result.correlation.coef[0] if self.error_model == "AR" else result.correlation.share
        )
        assert_allclose(actual, expected, rtol=0, atol=1e-5)
        return actual

    def compute_wald_f(self, column, parameter):
        """Return the F statistic of `column`, or of its product with the exposure."""
        terms = [(column,), (column, "exposure")] if "interact" in self.options else [(column,)]
        A, y, rows, _ = self.whiten_model(terms, parameter)
        n, k = A.shape
        inverse = linalg.pinv(A)
        residuals = y - A @ inverse @ y
        influence = inverse[-1]
        variance = residuals @ residuals / (n - k) * influence @ influence
        if self.error_model == "HC1":
            variance = np.sum((influence * residuals) ** 2) * n / (n - k)
        elif self.error_model == "HC3":
            variance = np.sum((influence * residuals / (1 - np.diag(A @ inverse))) ** 2)
        elif self.error_model == "clusters":
            sums = np.bincount(self.clusters[rows], influence * residuals)
            variance = sums @ sums * len(sums) / (len(sums) - 1) * (n - 1) / (n - k)
        return (influence @ y) ** 2 / variance

    def compute_partial_test(self, terms, term, parameter):
        """Return (p, F, df_num) of `term` adjusted for `terms`. An aliased term has p = inf."""
        A, y, *_ = self.whiten_model([*terms, term], parameter)
        width = self.build_term_columns(term).shape[1]
        reduced_rss, reduced_rank = compute_rss_and_rank(A[:, :-width], y, intercept=False)
        rss, rank = compute_rss_and_rank(A, y, intercept=False)
        df_num = rank - reduced_rank
        if df_num == 0:
            return np.inf, np.nan, 0
        f = (reduced_rss - rss) / df_num / (rss / (len(y) - rank))
        return stats.f.sf(f, df_num, len(y) - rank), f, df_num

    def list_candidates(self, selected_terms, interactions):
        """Return the terms that may enter a model with the `selected_terms` terms."""
        terms = [(column,) for column in self.candidate_columns]
        if interactions:
            labels = sorted(
                term[0] for term in [*self.base_terms, *selected_terms] if len(term) == 1
            )
            # Wide factors are excluded from products, and `apply_small_blocks` lowers that limit.
            max_width = get_block_sizes().max_narrow_factor_columns
            labels = [label for label in labels if self.variables[label].shape[1] <= max_width]
            terms += combinations_with_replacement(labels, 2)
        excluded_terms = {*selected_terms, (FACTOR_COVARIATE, FACTOR_COVARIATE)}
        return [term for term in terms if term not in excluded_terms]

    def select_move(self, selected_terms, interactions, parameter):
        """Return the next step as (action, term, F, df_num), or None at the end of the search."""
        main_effects = {(label,) for term in selected_terms if len(term) == 2 for label in term}
        drop_tests = {
            term: self.compute_partial_test(
                [t for t in selected_terms if t != term], term, parameter
            )
            for term in selected_terms
            if term not in main_effects
        }
        if drop_tests:
            term = max(drop_tests, key=drop_tests.get)
            if drop_tests[term][0] > PVALUE_THRESHOLD:
                return "drop", term, *drop_tests[term][1:]
        if len(selected_terms) == MAX_TERMS:
            return None
        add_tests = {
            term: self.compute_partial_test(selected_terms, term, parameter)
            for term in self.list_candidates(selected_terms, interactions)
        }
        term = min(add_tests, key=add_tests.get, default=None)
        if term is None or add_tests[term][0] > PVALUE_THRESHOLD:
            return None
        return "add", term, *add_tests[term][1:]

    def run_stepwise(self, interactions, parameter):
        """Return the steps and the selected terms of a search that refits every model."""
        steps = []
        selected_terms = []
        while move := self.select_move(selected_terms, interactions, parameter):
            steps.append(move)
            action, term, *_ = move
            selected_terms = (
                [*selected_terms, term]
                if action == "add"
                else [t for t in selected_terms if t != term]
            )
        return steps, selected_terms

    def estimate_search_parameter(self, interactions):
        """Alternate between REML and a search until the selected terms stop changing."""
        if self.error_model not in CORRELATION_MODELS:
            return None
        terms = set()
        parameter = self.estimate_parameter(terms)
        for _ in range(MAX_REESTIMATES):
            selected_terms = set(self.run_stepwise(interactions, parameter)[1])
            if selected_terms == terms:
                break
            terms = selected_terms
            parameter = self.estimate_parameter(terms)
        return parameter
