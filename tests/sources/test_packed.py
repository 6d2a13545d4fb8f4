import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_score

import partialf as pf
from partialf.sklearn import ScreenSelector, StepwiseRegressor
from tests.genotypes import draw_genotypes, write_plink_files
from tests.oracle import SEEDS, apply_small_blocks

PLINK_RESULTS = [
    [199.0, 0.773869, 0.0951267, 0.146371, 0.516521],
    [200.0, 0.5625, 1.07874, 0.107009, 1.60779e-19],
    [201.0, 0.830846, 0.160418, 0.163237, 0.326945],
    [198.0, 0.138889, 0.136584, 0.17155, 0.426905],
]


def make_study(sample_count=203, variant_count=40, missing_rate=0.02):
    rng = np.random.default_rng(0)
    counts, Z = (
        draw_genotypes(rng, sample_count, variant_count, missing_rate),
        rng.standard_normal((sample_count, 2)),
    )
    return counts, np.nan_to_num(counts[:, 5]) + Z[:, 0] + rng.standard_normal(sample_count), Z


@pytest.fixture
def bed_study(tmp_path):
    counts, y, Z = make_study()
    return pf.read_bed(write_plink_files(tmp_path / "study.v1", counts)), counts, y, Z


@given(
    SEEDS,
    st.integers(30, 140),
    st.sampled_from(["raise", "mean", "pairwise", "drop"]),
    st.tuples(*[st.booleans()] * 4),
)
def test_screen_screen_hits_and_stepwise_with_packed_genotypes_equal_dense_results(
    seed, sample_count, missing, flags
):
    rng, (is_weighted, intercept, is_shuffled, use_small_blocks) = (
        np.random.default_rng(seed),
        flags,
    )
    counts = draw_genotypes(
        rng, sample_count, 37, {"raise": 0, "drop": 0.003}.get(missing, 0.05), 0.2
    )
    counts[:, 3], counts[:, 9] = 2, counts[:, 8]
    rows = rng.permutation(sample_count)[:-3] if is_shuffled else np.arange(sample_count)
    Y = np.nan_to_num(counts[rows][:, [1, 20]]) + rng.standard_normal((len(rows), 2))
    Z = rng.standard_normal(len(rows))
    options = {
        "missing": missing,
        "intercept": intercept,
        "weights": rng.integers(0, 9, len(rows)) if is_weighted else None,
    }

    def compute_results(X, covariate):
        screening = pf.screen(X, Y, covariates=[covariate, Z], **options)
        yield from (
            screening.f,
            screening.n_obs,
            screening.status == "constant",
            np.log(screening.calibrated_pvalue).round(3),
        )
        yield np.sort(pf.screen_hits(X, Y, 0.05, covariates=Z, **options)["f"])
        yield pf.screen(X, Y[:, 0], interact=Z, **options).f
        yield pf.screen(X, np.where(Y[:, 0] > np.median(Y[:, 0]), "a", "b"), **options).f
        if missing != "pairwise":
            selection = pf.stepwise(X, Y[:, 0], p_enter=0.02, **options)
            yield from (selection.steps["f"], selection.predict(X, unseen="nan"))
            yield pf.screen(X, Y[:, 0], correlation=pf.RandomIntercept(rows % 7), **options).f

    with tempfile.TemporaryDirectory() as directory:
        genotypes = pf.read_bed(write_plink_files(Path(directory, "x"), counts))
        X = genotypes.subset(genotypes.samples[rows], np.arange(37) != 30)
        assert_array_equal(X, np.delete(counts[rows], 30, 1))
        expected = list(compute_results(np.asarray(X), 0))
        with apply_small_blocks(use_small_blocks):
            for actual, expected_values in zip(compute_results(X, "v0"), expected, strict=True):
                assert_allclose(actual, expected_values, rtol=1e-6, atol=1e-9)


def test_screen_with_pairwise_deletion_equals_plink(bed_study):
    X, _, y, Z = bed_study
    screening = pf.screen(X, y, covariates=Z, missing="pairwise").table[[0, 5, 17, 39]]
    n_obs, frequency, coef, stderr, pvalue = np.transpose(PLINK_RESULTS)
    assert_allclose(
        [screening["n_obs"], screening["frequency"], screening["coef"]],
        [n_obs, frequency, coef],
        rtol=1e-5,
    )
    assert_allclose([screening["stderr"], screening["pvalue"]], [stderr, pvalue], rtol=1e-5)


def test_screen_with_genotypes_reports_variant_positions_in_tables_and_plots(bed_study):
    X, counts, y, _ = bed_study
    screening = pf.screen(X, y, missing="mean")
    assert next(iter(screening.top(1)[["term", "chrom", "pos"]])) == {
        "term": "v5",
        "chrom": "1",
        "pos": 501,
    }
    assert_allclose(screening.table["frequency"], np.nanmean(counts, axis=0) / 2)
    assert pf.screen_hits(X, y, missing="mean")["pos"].tolist() == [501]
    assert [label.get_text() for label in screening.plot().get_xticklabels()] == list("1234")
    assert f"{screening.inflation:.3f}" in screening.plot("qq").get_legend().get_title().get_text()
    assert (X.shape, X.variants["allele1"][0], pickle.loads(pickle.dumps(X)).samples[2]) == (
        (203, 40),
        "A",
        "s2",
    )


def test_screen_with_missing_genotype_calls_raises_value_error(bed_study):
    with pytest.raises(ValueError, match=r"missing values .* column 'v\d+'.*pairwise"):
        pf.screen(*bed_study[::2])


def test_screen_with_response_index_unequal_to_sample_ids_raises_value_error(bed_study):
    X, _, y, _ = bed_study
    y = pd.Series(y, X.samples)
    expected = pf.screen(X, y, missing="mean").f
    for misaligned_y in y[::-1], y[5:], y.reset_index(drop=True):
        with pytest.raises(ValueError, match=r"X.subset\(samples=ids\)"):
            pf.screen(X, misaligned_y)
    assert_allclose(pf.screen(X.subset(samples=y.index[::-1]), y[::-1], missing="mean").f, expected)


def test_genotypes_with_duplicate_ids_raise_value_error_only_on_lookup(tmp_path):
    counts, y, _ = make_study(missing_rate=0)
    X = pf.read_bed(
        write_plink_files(tmp_path / "x", counts, ["1", "2"] * 101 + ["3"], ["."] * 39 + ["last"])
    )
    selection = pf.stepwise(X, y, covariates="last")
    assert_allclose(selection.predict(X), pf.stepwise(counts, y, covariates=[39]).predict(counts))
    # Variants with duplicate ids are matched by chromosome, position and alleles.
    assert_allclose(selection.predict(X.subset(variants=np.arange(40) > 0)), selection.predict(X))
    for lookup in (
        lambda: X.subset(samples=["1"]),
        lambda: X.subset(variants="."),
        lambda: pf.screen(X, y, covariates="."),
        lambda: pf.screen(X, y, exclude=["."] * 20),
    ):
        with pytest.raises(ValueError, match="ambiguous"):
            lookup()


def test_screen_selector_and_stepwise_regressor_with_genotypes_equal_dense_results(bed_study):
    X, counts, y, _ = bed_study
    assert_array_equal(ScreenSelector(k=1, missing="mean").fit_transform(X, y), counts[:, [5]])
    model = StepwiseRegressor(missing="mean")
    assert_allclose(cross_val_score(model, X, y), cross_val_score(model, counts, y))


@pytest.mark.parametrize(
    ("extension", "corrupt_bytes", "pattern"),
    [
        ("bed", lambda data: data[:-1], "wrong size"),
        ("bed", lambda data: b"##" + data[2:], "magic number"),
        ("bed", lambda data: data[:2] + b"\0" + data[3:], "variant-major"),
        ("bim", lambda data: data + b"1 x 0 1 A C\n", "wrong size"),
        (
            "bim",
            lambda data: data.replace(b"\tG", b"", 1),
            "same number of fields; got 5 in '.*v0.*' and 6 in '.*v1",
        ),
        ("bim", lambda data: data.replace(b"\t101", b"\tx", 1), "Field 4"),
        ("fam", None, r"x\.fam does not exist"),
    ],
)
def test_read_bed_with_corrupt_or_missing_file_raises(tmp_path, extension, corrupt_bytes, pattern):
    path = Path(f"{write_plink_files(tmp_path / 'x', make_study()[0])}.{extension}")
    if corrupt_bytes:
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=pattern):
        _ = pf.read_bed(tmp_path / "x.bed").variants


def test_read_bed_with_bom_crlf_and_blank_lines_parses_fields(tmp_path):
    prefix = write_plink_files(tmp_path / "x", make_study()[0])
    for path in tmp_path.glob("x.??m"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    X = pf.read_bed(prefix)
    assert (X.variants["chrom"][0], X.variants["allele2"][-1], X.families[0]) == ("1", "G", "f0")


def test_predict_with_swapped_alleles_recodes_counts_and_rejects_different_alleles(tmp_path):
    rng = np.random.default_rng(0)
    counts = draw_genotypes(rng, 50, 4, 0.05, 0.3)
    fit = pf.ols(
        pf.read_bed(write_plink_files(tmp_path / "x", counts)), rng.random(50), missing="mean"
    )
    fit.save(tmp_path / "model")
    counts[:, 1] = 2 - counts[:, 1]
    bim = write_plink_files(tmp_path / "new", counts).with_suffix(".bim")
    bim.write_text(bim.read_text().replace("101\tA\tG", "101\tG\tA"))
    for model in fit, pf.load(tmp_path / "model"):
        assert_allclose(model.predict(pf.read_bed(bim)), fit.fitted)
    bim.write_text(bim.read_text().replace("101\tG\tA", "101\tC\tT"))
    with pytest.raises(ValueError, match="'v1' has the alleles"):
        fit.predict(pf.read_bed(bim))
