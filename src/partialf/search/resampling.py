"""The driver of `resample`: selection frequencies, held-out p-values and an averaged model."""

from copy import replace
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Floats, Ints, to_index_array
from partialf.inference.criteria import Criteria
from partialf.inference.prediction import LinearPredictor
from partialf.inference.splits import TrainTestSplit
from partialf.linalg.problem import Problem
from partialf.screening.responses import check_response_has_residual
from partialf.search.averaging import average_fits, estimate_model_elements
from partialf.search.batch import (
    SearchInput,
    SearchResult,
    SearchSpec,
    map_separate_fits,
    run_searches,
)
from partialf.search.compiled_splits import run_compiled_splits, run_compiled_tests
from partialf.search.cross_validation import (
    ErrorCurve,
    compute_ensemble_errors,
    evaluate_splits,
    get_initial_size_limit,
    has_lower_ensemble_error,
    select_model_size,
)
from partialf.search.holdout import (
    aggregate_pvalues,
    compute_holdout_pvalues,
    select_testable_terms,
)
from partialf.search.problem import SearchProblem, SplitSpec
from partialf.search.products import TermPair, append_products
from partialf.search.rules import ResolvedRule, RuleFactory, RuleSpec
from partialf.search.selection import search_until_convergence

# The fraction of the observations that each search uses, for inference and for prediction.
_INFERENCE_TRAIN_FRACTION = 0.5
_PREDICTION_TRAIN_FRACTION = 0.63
# For prediction, each search may be restricted to a random sample of the candidates.
_CANDIDATE_SAMPLE_FRACTION = 0.1
_MIN_SAMPLED_CANDIDATES = 20
# The number of splits on which sampled candidates are compared with all candidates.
_PILOT_SPLIT_COUNT = 16


class SplitModel(NamedTuple):
    """The `terms` selected on one split. Indices beyond the problem's terms refer to `pairs`."""

    terms: Ints
    pairs: list[TermPair]


class HoldoutTests(NamedTuple):
    """The `rule` of one split, and the held-out `pvalues` of a prefix of its selected terms."""

    rule: ResolvedRule
    pvalues: Floats


class EnsembleSize(NamedTuple):
    """The model `size` at which the average of the splits' models has the smallest `errors`."""

    size: int
    errors: ErrorCurve
    samples_candidates: bool


class ResamplingResult(NamedTuple):
    """The statistics of every term that at least one search selected."""

    problem: SearchProblem
    """The problem after any decorrelation."""
    splits: list[TrainTestSplit]
    pairs: list[TermPair]
    """The products that indices in `terms` beyond the problem's terms refer to."""
    terms: Ints
    frequencies: Floats
    pvalues: Floats
    predictor: LinearPredictor
    """The average of the splits' fits, on the columns of the covariates and then of `terms`."""
    evaluation: list[HoldoutTests] | EnsembleSize
    """The tests of each split or, under the criterion "cv", the selected size."""
    selections: list[Ints]
    """The terms of each split's model, with the indices that `terms` uses."""
    held_out_predictions: Floats
    """For each row, the mean prediction of the models that did not train on it, or NaN."""


def resample_searches(
    problem: SearchProblem, spec: SearchSpec, split_spec: SplitSpec, split_count: Any
) -> ResamplingResult:
    """Run `spec` on the splits of `split_spec.cv`, or else on `split_count` random splits."""
    problem = problem.decorrelate_rows(problem.data.covariates)
    if problem.correlation:  # All splits share the final estimate of a default stepwise search.
        default_spec = SearchSpec("stepwise", RuleSpec(is_calibrated=True))
        problem = search_until_convergence(problem, default_spec).problem
    is_for_prediction = spec.rule.criterion == "cv"
    error_model = problem.error_model
    row_set = problem.data.row_set
    rng = np.random.default_rng(split_spec.rng)
    if split_spec.cv is None:
        fraction = _PREDICTION_TRAIN_FRACTION if is_for_prediction else _INFERENCE_TRAIN_FRACTION
        splits = error_model.draw_splits(row_set, split_count, fraction, rng)
    else:
        splits = error_model.resolve_folds(row_set, split_spec.cv, split_spec.input_response, rng)
    seeds = rng.integers(2**63, size=len(splits)).tolist()
    check_response_has_residual(problem.data)

    run_splits = _select_ensemble if is_for_prediction else _select_and_test
    models, evaluation = run_splits(problem, spec, splits, seeds)
    pairs, selections = _renumber_products(problem.data.terms.count, models)
    terms, counts = np.unique(np.concatenate(selections), return_counts=True)
    if isinstance(evaluation, EnsembleSize):
        pvalues = np.full(len(terms), np.nan)
    else:
        split_pvalues = np.ones((len(splits), len(terms)))
        for row, selected_terms, tests in zip(split_pvalues, selections, evaluation, strict=True):
            row[terms.searchsorted(selected_terms[: len(tests.pvalues)])] = tests.pvalues
        pvalues = aggregate_pvalues(split_pvalues)
    predictor, predictions = average_fits(problem, pairs, terms, splits, selections)
    frequencies = counts / len(splits)
    return ResamplingResult(
        problem,
        splits,
        pairs,
        terms,
        frequencies,
        pvalues,
        predictor,
        evaluation,
        selections,
        predictions,
    )


def _select_and_test(
    problem: SearchProblem, spec: SearchSpec, splits: list[TrainTestSplit], seeds: list[int]
) -> tuple[list[SplitModel], list[HoldoutTests]]:
    """Search on the training rows of each split, and test the selected terms on its test rows."""
    error_model = replace(problem.error_model, is_calibrated=True)
    data = problem.data
    models: dict[int, SplitModel] = {}
    rules: dict[int, ResolvedRule] = {}
    if paths := run_compiled_splits(problem, spec, splits):
        criteria = Criteria(0, 0, data.terms.count - len(data.covariates))
        rule = RuleFactory(spec.rule, data, problem.error_model, criteria).resolve_rule(0)
        models = {index: SplitModel(path.selected, []) for index, path in paths.items()}
        rules = dict.fromkeys(paths, rule)
    pending_indices = [index for index in range(len(splits)) if index not in paths]

    def store_model(result: SearchResult, search_input: SearchInput) -> None:
        index = pending_indices[search_input.spec_index]
        models[index] = SplitModel(result.selected, result.pairs)
        rules[index] = result.rule

    specs = [
        spec._replace(rows=splits[index].train, rule=spec.rule._replace(rng=seeds[index]))
        for index in pending_indices
    ]
    run_searches(problem, specs, store_model)
    ordered_models = [models[index] for index in range(len(splits))]
    is_ranked = spec.direction != "backward"
    pvalues: dict[int, Floats] = {}
    if not (spec.operands or len(spec.absorbed_terms)):
        selections = [model.terms for model in ordered_models]
        pvalues = run_compiled_tests(data, error_model, splits, selections, is_ranked)

    def test_terms(index: int) -> None:
        terms, pairs = models[index]
        pvalues[index] = np.empty(0)
        if len(terms):
            # With the encoding of all rows, tests also adjust for levels absent from training.
            rows = splits[index].test
            test = append_products(problem.select_rows(rows), pairs)
            if is_ranked:
                terms = select_testable_terms(test, terms)
            test_errors = error_model.select_rows(rows.indices)
            pvalues[index] = compute_holdout_pvalues(test, terms, spec.absorbed_terms, test_errors)

    untested_indices = [index for index in range(len(splits)) if index not in pvalues]
    map_separate_fits(test_terms, untested_indices, data, "tests", estimate_model_elements(data))
    return ordered_models, [
        HoldoutTests(rules[index], pvalues[index]) for index in range(len(splits))
    ]


def _select_ensemble(
    problem: SearchProblem, spec: SearchSpec, splits: list[TrainTestSplit], seeds: list[int]
) -> tuple[list[SplitModel], EnsembleSize]:
    """Truncate the searches of all splits at the size that minimises the out-of-bag error."""
    term_subsets = _sample_candidates(problem.data, spec, seeds)
    if term_subsets:
        # If few terms have an effect, most samples omit them, so sampling increases the error.
        pilot_spec = spec.fix_size(get_initial_size_limit(spec))
        pilot_splits = splits[:_PILOT_SPLIT_COUNT]
        full_paths = evaluate_splits(problem, pilot_spec, pilot_splits)
        sampled_paths = evaluate_splits(
            problem, pilot_spec, pilot_splits, term_subsets[:_PILOT_SPLIT_COUNT]
        )
        if has_lower_ensemble_error(problem.data.row_set, full_paths, sampled_paths):
            term_subsets = None
    size, errors, paths = select_model_size(
        problem, spec, splits, compute_ensemble_errors, term_subsets
    )
    models = [SplitModel(path.order[:size], path.pairs) for path in paths]
    return models, EnsembleSize(size, errors, bool(term_subsets))


def _sample_candidates(data: Problem, spec: SearchSpec, seeds: list[int]) -> list[Ints] | None:
    """Return a random `SearchSpec.allowed_terms` per seed, which decorrelates the splits' models.

    Return None if the search is backward, or if the sample would contain all candidates.
    """
    candidates = data.candidates
    parents = data.terms.parents
    sample_size = round(_CANDIDATE_SAMPLE_FRACTION * len(candidates))
    sample_size = max(sample_size, _MIN_SAMPLED_CANDIDATES, 2 * spec.min_terms)
    if sample_size >= len(candidates) or spec.direction == "backward":
        return None

    def sample_terms(seed: int) -> Ints:
        rng = np.random.default_rng(seed)
        terms = rng.choice(candidates, sample_size, replace=False, shuffle=False)
        if parents:
            required_terms = (parent for term in terms.tolist() for parent in parents.get(term, ()))
            terms = np.concatenate((terms, to_index_array(required_terms)))
        return np.unique(np.concatenate((terms, data.covariates, spec.initial_terms)))

    return [sample_terms(seed) for seed in seeds]


def _renumber_products(
    term_count: int, models: list[SplitModel]
) -> tuple[list[TermPair], list[Ints]]:
    """Return all selected products, and each model's terms with indices that refer to that list."""
    if not any(model.pairs for model in models):
        return [], [model.terms for model in models]
    selected_pairs = [
        [pairs[term - term_count] for term in terms[terms >= term_count]] for terms, pairs in models
    ]
    all_pairs = sorted(set().union(*selected_pairs))
    term_by_pair = {pair: term for term, pair in enumerate(all_pairs, term_count)}
    selections = [model.terms.copy() for model in models]
    for terms, pairs in zip(selections, selected_pairs, strict=True):
        terms[terms >= term_count] = [term_by_pair[pair] for pair in pairs]
    return all_pairs, selections
