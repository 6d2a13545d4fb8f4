"""One greedy search: the compiled loop, and the handlers of its requests for row access."""

from collections.abc import Callable, Mapping
from math import inf, log
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from partialf.arrays import NO_INDICES, Flags, Ints, to_index_array
from partialf.inference.error_model import ErrorModel
from partialf.kernels import rules, search_state
from partialf.kernels.move_selection import build_move, mark_eligible_terms
from partialf.kernels.rules import Move, Rule
from partialf.kernels.scores import Scores
from partialf.kernels.search import run_search
from partialf.linalg.absorption import absorb_factors, zero_term_columns
from partialf.linalg.coordinates import Coordinates
from partialf.linalg.model import Model, allocate_scores
from partialf.linalg.problem import Problem
from partialf.runtime.log import logger
from partialf.runtime.pool import report_progress
from partialf.runtime.sizes import get_block_sizes
from partialf.screening.statistics.wide_factor import compute_wide_factor_tests
from partialf.search.calibration import Calibrator
from partialf.search.candidates import CandidateState, build_empty_arrays
from partialf.search.initialization import create_coordinates
from partialf.search.products import ProductCandidates
from partialf.search.robust_tests import RobustTester, mark_shortlist
from partialf.sources.categorical import CategoricalSource

_INITIAL_STEP_CAPACITY = 64


class SearchPlan(NamedTuple):
    """The moves that a search may make. The size bounds count terms, excluding covariates."""

    allows_additions: bool
    allows_drops: bool
    min_terms: int
    max_terms: float
    build_rule: Callable[[int], tuple[Rule, float]]
    """Maps the number of product candidates to the rule, and to the ln p at or below which tests
    are calibrated."""
    error_model: ErrorModel = ErrorModel()
    """With a sandwich, the steps record robust tests."""
    is_robust: bool = False
    """Whether the robust tests also decide the moves."""


class SearchPath(NamedTuple):
    """The moves that a search made, and the reason that it stopped."""

    steps: NDArray[Any]
    """Records of the dtype `kernels.search_state.STEP_DTYPE`."""
    stop_reason: str


class Search:
    """A `model` of the covariates and `initial_terms`, which `run_plan` updates in place.

    Unless `coordinates` are passed, they are chosen for a search of `expected_steps` moves.
    `wide_factors` are the factors that are absorbed while they are in the model, keyed by term.
    """

    def __init__(
        self,
        problem: Problem,
        initial_terms: Ints,
        allows_additions: bool,
        expected_steps: float = inf,
        products: ProductCandidates | None = None,
        coordinates: Coordinates | None = None,
        wide_factors: Mapping[int, CategoricalSource] = frozendict(),
    ) -> None:
        self._wide_factors = wide_factors
        self._narrow_problem = zero_term_columns(problem, self._wide_factors)
        self._product_candidates = products
        self._allows_additions = allows_additions
        self._expected_steps = expected_steps
        self._build_model(np.concatenate((problem.covariates, initial_terms)), coordinates)

    def run_plan(self, plan: SearchPlan) -> SearchPath:
        """Add and drop terms until `plan` allows no move."""
        self._plan = plan
        self._state = np.zeros(1, search_state.STATE_DTYPE)[0]
        # Results keep this buffer, so it must not expose uninitialised memory.
        self._steps = np.zeros(_INITIAL_STEP_CAPACITY, search_state.STEP_DTYPE)
        self._reset_model_state()
        while True:
            qr, fitted_responses, model_terms, columns = self._model_arrays
            request = run_search(
                qr,
                fitted_responses,
                model_terms,
                columns,
                self._candidate_arrays,
                self._masks,
                self._addition_scores,
                self._drop_scores,
                self._rule,
                self._limits,
                self._steps,
                self._state,
            )
            self.model.sync_rank()
            step_count = int(self._state["step_count"])
            if request < len(search_state.STOP_REASONS):
                report_progress(step_count, None, "steps")
                return SearchPath(self._steps[:step_count], search_state.STOP_REASONS[request])
            if step_count + 1 >= len(self._steps):
                steps = np.zeros(4 * step_count, search_state.STEP_DTYPE)
                steps[:step_count] = self._steps[:step_count]
                self._steps = steps
            term = int(self._state["term"])
            match request:
                case search_state.PAUSE:
                    report_progress(step_count, None, "steps")
                    self._register_products()
                case search_state.CROSS_PRODUCTS:
                    self._candidates.compute_cross_products(self._candidate_arrays, self._state)
                case search_state.TEST_ADDS:
                    self._candidates.recheck_scores(self._addition_scores, self._masks.eligible)
                    self._score_wide_factors(self._addition_scores)
                    self._test_robust_additions()
                case search_state.TEST_DROPS:
                    self._score_wide_factors(self._drop_scores)
                    self._test_robust_drops()
                case search_state.CALIBRATE:
                    self._calibrate_move(term)
                case search_state.PREPARE_TERM:
                    self._prepare_addition(term)
                case search_state.MOVE_WIDE_FACTOR:
                    self._move_wide_factor(term)

    @property
    def _model_size(self) -> int:
        return len(self.model.term_indices) - len(self.problem.covariates)

    def _build_model(self, members: Ints, coordinates: Coordinates | None = None) -> None:
        """Factorise the terms `members`, absorbing the wide factors among them."""
        wide_factors = self._wide_factors
        absorbed_factors = [wide_factors[term] for term in members.tolist() if term in wide_factors]
        self._absorbed_problem = problem = absorb_factors(self._narrow_problem, absorbed_factors)
        if self._product_candidates:
            problem = self._product_candidates.extend_problem(problem)
        self.problem = problem
        coordinates = coordinates or create_coordinates(
            problem, members, self._expected_steps, bool(self._product_candidates)
        )
        logger.debug("plan: coordinates=%s", type(coordinates).__name__)
        self.model = Model(
            coordinates, problem.terms, problem.row_set.is_centred, members, self._allows_additions
        )

    def _reset_model_state(self) -> None:
        """Initialise all state that depends on the result of `_build_model`."""
        if self._plan.allows_additions:
            self._candidates = CandidateState(self.model, self._state)
        self._allocate_term_arrays()
        error_model = self._plan.error_model
        self._calibrator = None
        self._robust_tester = None
        if len(self._masks.max_f_statistics) or error_model.sandwich:
            self._calibrator = Calibrator(self.problem, self.model, error_model)
            if error_model.sandwich:
                self._robust_tester = RobustTester(self._calibrator.vectors, error_model.sandwich)
                self._robust_tester.check_leverage()
        self._register_products()

    def _allocate_term_arrays(self) -> None:
        """Initialise the rule, the limits and every array with one element per term."""
        plan = self._plan
        problem = self.problem
        term_count = problem.terms.count
        product_count = len(self._product_candidates.pairs) if self._product_candidates else 0
        self._rule, calibration_threshold = plan.build_rule(product_count)
        sandwich = plan.error_model.sandwich
        if sandwich and plan.is_robust:
            self._rule = self._rule._replace(cluster_df=float(sandwich.get_df(0)))
        is_movable = np.ones(term_count, np.bool_)
        is_movable[problem.covariates] = False
        in_model = np.zeros(term_count, np.bool_)
        in_model[self.model.term_indices] = True
        wide_terms = NO_INDICES
        if self._wide_factors:
            wide_terms = to_index_array(term for term in self._wide_factors if is_movable[term])
        is_eligible = np.empty(term_count, np.bool_)
        max_f_statistics = np.full(term_count if calibration_threshold > -inf else 0, np.nan)
        self._masks = search_state.TermMasks(
            is_movable,
            in_model,
            is_eligible,
            wide_terms,
            problem.terms.edges,
            max_f_statistics,
            np.full(term_count if sandwich else 0, np.nan),
        )
        self._addition_scores = allocate_scores(1, term_count if plan.allows_additions else 0)
        self._drop_scores = allocate_scores(1, term_count if plan.allows_drops else 0)
        sizes = get_block_sizes()
        self._limits = search_state.SearchLimits(
            plan.allows_additions,
            plan.allows_drops,
            len(problem.covariates),
            plan.min_terms,
            int(min(plan.max_terms, 2**62)),
            calibration_threshold,
            problem.row_set.is_centred,
            float(problem.row_set.df_total),
            sizes.task_elements,
            # Pause after every move if it may create product terms.
            0 if self._product_candidates else sizes.operations_between_pauses,
        )
        self._refresh_kernel_arrays()

    def _refresh_kernel_arrays(self) -> None:
        """Rebuild the kernel's arguments, whose buffers may have been reallocated."""
        self._model_arrays = self.model.arrays
        if self._plan.allows_additions:
            self._candidate_arrays = self._candidates.build_arrays()
        else:
            self._candidate_arrays = build_empty_arrays(self.model)

    def _prepare_addition(self, term: int) -> None:
        """Reserve capacity for `term`, and extend the coordinates if they do not span it."""
        start, stop = self.problem.terms.get_column_range(term)
        if not self.model.coordinates.is_spanned[start:stop].all():
            plan = self._plan
            size = self._model_size
            max_steps = int(min(plan.max_terms - size, self.problem.row_set.n_obs))
            min_f_statistic = 0.0 if size < plan.min_terms else _estimate_entry_f(self._rule)
            mark_eligible_terms(self._masks, True)
            self._candidates.extend_subspace(
                term, self._addition_scores, self._masks.eligible, max_steps, min_f_statistic
            )
        self._state["has_all_axes"] = self.model.coordinates.is_complete
        self.model.reserve_term(term)
        self._refresh_kernel_arrays()

    def _register_products(self) -> None:
        """Add the products of the model's terms to the candidates, if the search uses them."""
        if not self._product_candidates:
            return
        if new_products := self._product_candidates.register_pairs(
            self.model.term_indices, self._absorbed_problem
        ):
            self.problem = self._product_candidates.extend_problem(self._absorbed_problem)
            self._candidates.append_terms(self.problem, new_products)
            self._allocate_term_arrays()
            if self._calibrator:
                self._calibrator.vectors.problem = self.problem

    def _build_move(self, term: int) -> Move:
        """Return the addition or drop of `term`, from its latest scores."""
        is_addition = not self._masks.in_model[term]
        scores = self._addition_scores if is_addition else self._drop_scores
        df_resid = self._limits.df_total - self.model.rank
        return build_move(scores, self._rule, term, is_addition, df_resid, self._model_size)

    def _calibrate_move(self, term: int) -> None:
        assert self._calibrator
        move = self._build_move(term)
        masks = self._masks
        mark_eligible_terms(masks, move.is_addition)
        is_pending = masks.eligible & np.isnan(masks.max_f_statistics)
        if not move.is_addition and self._model_size > self._plan.max_terms:
            is_pending &= np.arange(len(is_pending)) == term  # The drop is unconditional.
        scores = self._addition_scores if move.is_addition else self._drop_scores
        self._calibrator.calibrate_moves(
            move, scores, is_pending, self._rule, masks.max_f_statistics
        )

    def _test_robust_additions(self) -> None:
        """Test the additions that can be the next move, if the error model has a sandwich."""
        plan = self._plan
        sandwich = plan.error_model.sandwich
        if not sandwich:
            return
        scores = self._addition_scores
        df_resid = self._limits.df_total - self.model.rank
        is_pending = self._masks.eligible & (scores.df > 0) & (scores.df < df_resid)
        log_threshold = self._limits.calibration_threshold
        # Except under HAC, a calibrated p is at least a permutation p, which is close to the
        # classical p. Only classically significant terms can then enter, which saves a pass.
        needs_classical_significance = (
            log_threshold > -inf and sandwich.kind != "HAC" and self._model_size >= plan.min_terms
        )
        if needs_classical_significance or not plan.is_robust:
            is_listed = mark_shortlist(scores, is_pending, df_resid, log_threshold)
            has_tests = self._test_robust_moves(scores, is_listed, True)
            is_pending &= ~is_listed
            if not plan.is_robust:
                return
            if has_tests:
                scores.df[is_pending] = 0
                return
        self._test_robust_moves(scores, is_pending, True)

    def _test_robust_drops(self) -> None:
        """Test all eligible drops, if the error model has a sandwich."""
        if self._robust_tester:
            scores = self._drop_scores
            self._test_robust_moves(scores, self._masks.eligible & (scores.df > 0), False)

    def _test_robust_moves(self, scores: Scores, is_requested: Flags, is_addition: bool) -> bool:
        """Store the robust F of the requested terms, and return whether any is defined."""
        robust_tester = self._robust_tester
        assert robust_tester
        report_progress(int(self._state["step_count"]), None, "steps")
        terms = is_requested.nonzero()[0]
        is_explicit = is_requested.copy()
        is_explicit[self._masks.wide_factors] = False
        f_statistics = self._masks.robust_f_statistics
        f_statistics[is_explicit] = robust_tester.test_moves(
            scores, is_explicit.nonzero()[0], is_addition
        )
        if self._plan.is_robust:
            robust_tester.replace_scores(scores, terms, f_statistics[terms], is_addition)
        return not np.isnan(f_statistics[terms]).all()

    def _score_wide_factors(self, scores: Scores) -> None:
        """Write to `scores` the tests of eligible wide factors, which the kernel cannot score."""
        masks = self._masks
        if not len(masks.wide_factors):
            return
        wide_factors = self._wide_factors
        members = self.model.term_indices
        problem = self._narrow_problem
        if self._product_candidates:
            problem = self._product_candidates.extend_problem(problem)
        for term in masks.wide_factors[masks.eligible[masks.wide_factors]].tolist():
            other_terms = [member for member in members if member != term]
            tests = compute_wide_factor_tests(
                problem._replace(covariates=to_index_array(other_terms)),
                [
                    wide_factors[other_term]
                    for other_term in other_terms
                    if other_term in wide_factors
                ],
                wide_factors[term],
                self._plan.error_model,
                self._limits.calibration_threshold,
            )
            scores.effect[0, term] = tests.effect.item()
            scores.rss[0, term] = tests.rss.item()
            scores.df[term] = tests.df_num
            scores.relative_errors[term] = tests.relative_error.item()
            # Assign to a slice, because `max_f_statistics` is empty without calibration.
            masks.max_f_statistics[term : term + 1] = np.ravel(tests.max_f_statistic)

    def _move_wide_factor(self, term: int) -> None:
        """Add or drop the wide factor `term`, which requires a new factorisation."""
        move = self._build_move(term)
        members = self.model.term_indices
        if move.is_addition:
            members.append(term)
        else:
            members.remove(term)
        self._build_model(to_index_array(members))
        model = self.model
        absorbed_rank = self.problem.row_set.absorbed_rank
        has_constant = bool(absorbed_rank or model.has_constant)
        model_summary = model.rss, float(model.rank + absorbed_rank), has_constant
        search_state.record_move(move, model_summary, self._masks, self._steps, self._state)
        self._reset_model_state()


def _estimate_entry_f(rule: Rule) -> float:
    """Return the approximate F at which `rule` adds one column, for use by the look-ahead only."""
    if rule.kind == rules.P_VALUE:
        return float(special.ndtri_exp(max(rule.entry_threshold, -700) - log(2)) ** 2)
    if rule.kind == rules.F_VALUE:
        return rule.entry_threshold
    return log(rule.n_obs) if rule.kind in (rules.BIC, rules.EBIC) else 1.0
