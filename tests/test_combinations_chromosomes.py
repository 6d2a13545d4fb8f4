"""Sex chromosomes and LOCO with other options, against one screen of an array per chromosome."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from partialf.errors import ParameterError
from tests.cohorts import write_cohort, write_pgen_files
from tests.genotypes import draw_genotypes
from tests.input_formats import build_windows, parse_column_indices

ROW_COUNT = 100
CHROMOSOMES = np.repeat(["1", "2", "X", "Y", "MT"], [6, 6, 3, 2, 2])
RNG = np.random.default_rng(0)
SEX = RNG.choice([1, 2, 0], ROW_COUNT, p=[0.5, 0.4, 0.1])
COUNTS = draw_genotypes(RNG, ROW_COUNT, len(CHROMOSOMES), min_frequency=0.25)
COUNTS[np.ix_(SEX == 2, CHROMOSOMES == "Y")] = np.nan
VALUES = COUNTS / np.where(np.isin(CHROMOSOMES, ["Y", "MT"]), 2, 1)
RESPONSES = COUNTS[:, [8, 13]] + (SEX == 1)[:, None] + RNG.standard_normal((ROW_COUNT, 2))
CLASSES = RNG.choice(["a", "b", "c"], ROW_COUNT)
WINDOWS = [(6, 12), (12, 15)]
OPTIONS = frozendict(
    weights={"weights": RNG.integers(4, size=ROW_COUNT)},
    frequencies={"frequencies": RNG.integers(4, size=ROW_COUNT)},
    pairwise={"missing": "pairwise"},
    time={"time": RNG.permutation(ROW_COUNT)},
    HC3={"cov": "HC3"},
    clusters={"clusters": RNG.integers(15, size=ROW_COUNT)},
    absorb={"absorb": RNG.integers(4, size=ROW_COUNT)},
    interact={"interact": RNG.standard_normal(ROW_COUNT)},
)
OPTION_PAIRS = [pair for pair in combinations(OPTIONS, 2) if pair != ("HC3", "clusters")]


@pytest.fixture(scope="module")
def genotypes_by_format(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    autosomes = write_cohort(directory / "autosomes", COUNTS[:, :12], CHROMOSOMES[:12], SEX)
    others = write_cohort(
        directory / "others", COUNTS[:, 12:], CHROMOSOMES[12:], SEX, first_variant=12
    )
    dosages = write_pgen_files(directory / "dosages", COUNTS, CHROMOSOMES.tolist(), SEX)
    return {"bed filesets": pf.read_bed([autosomes, others]), "pgen": pf.read_pgen(dosages)}


@pytest.fixture(params=["bed filesets", "pgen"])
def genotypes(request, genotypes_by_format):
    return genotypes_by_format[request.param]


def compute_loco_kinship(chromosome, rows):
    """Return the kinship of `rows` from the autosomes other than `chromosome`."""
    counts = COUNTS[:, np.isin(CHROMOSOMES, ["1", "2"]) & (chromosome != CHROMOSOMES)]
    frequencies = counts.mean(axis=0) / 2
    Z = ((counts - 2 * frequencies) / np.sqrt(2 * frequencies * (1 - frequencies)))[rows]
    return pf.Kinship(Z @ Z.T / Z.shape[1])


def compute_expected_f(y, options, uses_loco=False):
    """Return the F statistics of all variants, with the samples and covariates of PLINK 2."""
    statistics = []
    for chromosome in dict.fromkeys(CHROMOSOMES):
        rows = {"X": SEX != 0, "Y": SEX != 2}.get(chromosome, slice(None))
        row_options = {
            name: value[rows] if isinstance(value, np.ndarray) else value
            for name, value in options.items()
        }
        if chromosome == "X":
            row_options["covariates"] = SEX[rows] == 1
        if uses_loco:
            row_options["correlation"] = compute_loco_kinship(chromosome, rows)
        X = VALUES[rows][:, chromosome == CHROMOSOMES]
        statistics.append(pf.screen(X, y[rows], **row_options).f)
    return np.concatenate(statistics)


def assert_hits_partition_tests(genotypes, options, expected_f, rtol):
    """Assert that `windows` and `exclude_windows` partition the tests in `expected_f`."""
    is_inside = np.zeros(expected_f.shape, bool)
    for response, (start, stop) in enumerate(WINDOWS):
        is_inside[start:stop, response] = True
    windows = build_windows(genotypes, WINDOWS)
    for name, is_tested in ("windows", is_inside), ("exclude_windows", ~is_inside):
        hits = pf.screen_hits(genotypes, RESPONSES, 1, **options, **{name: windows})
        actual_f = np.full(expected_f.shape, np.nan)
        actual_f[parse_column_indices(hits["term"]), hits["response"].astype(int)] = hits["f"]
        assert_allclose(actual_f, np.where(is_tested, expected_f, np.nan), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("option_names", OPTION_PAIRS, ids="+".join)
def test_screen_hits_with_windows_and_options_equals_screens_per_chromosome(
    genotypes_by_format, option_names
):
    genotypes = list(genotypes_by_format.values())[OPTION_PAIRS.index(option_names) % 2]
    first_name, second_name = option_names
    options = {"missing": "mean"} | OPTIONS[first_name] | OPTIONS[second_name]
    assert_hits_partition_tests(genotypes, options, compute_expected_f(RESPONSES, options), 1e-7)


@pytest.mark.parametrize("option_name", ["weights", "time", "interact"])
def test_screen_hits_with_loco_and_option_equals_screens_per_chromosome(genotypes, option_name):
    options = {"missing": "mean"} | OPTIONS[option_name]
    expected_f = compute_expected_f(RESPONSES, options, uses_loco=True)
    options["correlation"] = pf.Kinship.from_genotypes(genotypes, loco=True)
    # Both screens estimate the variance fraction with an optimiser, to about 6 digits.
    assert_hits_partition_tests(genotypes, options, expected_f, 1e-4)


@pytest.mark.parametrize("option_name", ["frequencies", "pairwise", "HC3", "clusters", "absorb"])
def test_screen_with_loco_and_incompatible_option_raises_parameter_error(genotypes, option_name):
    options = {"missing": "mean"} | OPTIONS[option_name]
    kinship = pf.Kinship.from_genotypes(genotypes, loco=True)
    with pytest.raises(ParameterError, match=r"correlation=pf\.Kinship"):
        pf.screen(genotypes, RESPONSES, correlation=kinship, **options)


@pytest.mark.parametrize("option_name", ["weights", "frequencies", "pairwise", "absorb"])
def test_screen_with_contrast_and_option_equals_screens_per_chromosome(genotypes, option_name):
    options = {"missing": "mean", "contrast": ("a", "b")} | OPTIONS[option_name]
    result = pf.screen(genotypes, CLASSES, **options)
    assert_allclose(result.f, compute_expected_f(CLASSES, options), rtol=1e-7, atol=1e-9)


def test_select_many_with_loco_groups_and_windows_equals_single_calls(genotypes):
    groups = np.arange(ROW_COUNT) % 2
    kinship = pf.Kinship.from_genotypes(genotypes, loco=True)
    windows = build_windows(genotypes, WINDOWS)
    batch = pf.select_many(
        genotypes, RESPONSES, groups, windows, covariates=SEX == 1, correlation=kinship
    )
    for response, group in batch.keys():  # noqa: SIM118
        rows, (start, stop) = groups == group, WINDOWS[response]
        expected = pf.stepwise(
            VALUES[rows, start:stop],
            RESPONSES[rows, response],
            covariates=SEX[rows] == 1,
            correlation=compute_loco_kinship(CHROMOSOMES[start], rows),
        )
        assert expected.selected
        assert_allclose(batch[response, group].steps["f"], expected.steps["f"], rtol=1e-4)
