"""Matching samples, variants and alleles between a fit and new genotypes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import partialf as pf
from tests.genotypes import write_plink_files

COUNTS = np.arange(30)[:, None] ** 2 // np.array([2, 5, 7, 11]) % 3.0
Z = np.cos(np.arange(30.0))[:, None]
Y = COUNTS @ [1, -2, 3, 0.5] + 4 * Z[:, 0] + 10
LOCI = ["1 100 A G", "1 100 A C", "2 100 A G", "2 200 AT A"]
UNIQUE_IDS = ["a", "b", "c", "d"]


def write_genotypes(prefix, ids, order=range(4), swapped_variants=(), loci=LOCI):
    """Write the variants of `COUNTS` in `order`, exchanging the alleles of `swapped_variants`."""
    counts = COUNTS.copy()
    lines = []
    for column in order:
        chromosome, position, first_allele, second_allele = loci[column].split()
        if column in swapped_variants:
            first_allele, second_allele = second_allele, first_allele
            counts[:, column] = 2 - counts[:, column]
        lines.append(f"{chromosome} {ids[column]} 0 {position} {first_allele} {second_allele}\n")
    write_plink_files(prefix, counts[:, list(order)]).with_suffix(".bim").write_text("".join(lines))
    return pf.read_bed(prefix)


@pytest.mark.parametrize("ids", [UNIQUE_IDS, ["."] * 4, ["a", "a", "c", "."]])
@pytest.mark.parametrize("role", ["X", "covariates", "add"])
def test_predict_with_reordered_and_swapped_variants_equals_response(tmp_path, ids, role):
    training = write_genotypes(tmp_path / "training", ids)
    new_genotypes = write_genotypes(
        tmp_path / "new", ids, order=[3, 2, 1, 0], swapped_variants=[1, 3]
    )
    arguments = (Z, new_genotypes)
    if role == "X":
        fit = pf.ols(training, Y).add(Z)
        arguments = (new_genotypes, Z)
    elif role == "covariates":
        fit = pf.forward(Z, Y, covariates=training).fit
    else:
        fit = pf.ols(Z, Y).add(training)
    fit.save(tmp_path / "model.json")
    for model in fit, pf.load(tmp_path / "model.json"):
        assert_allclose(model.predict(*arguments), Y)


def test_predict_with_other_covariate_alleles_raises_value_error(tmp_path):
    fit = pf.ols(Z, Y).add(write_genotypes(tmp_path / "training", UNIQUE_IDS))
    new_genotypes = write_genotypes(tmp_path / "new", UNIQUE_IDS, loci=["1 100 C T", *LOCI[1:]])
    with pytest.raises(ValueError, match=r"'a'.*alleles"):
        fit.predict(Z, new_genotypes)


def test_predict_with_absent_locus_raises_value_error(tmp_path):
    fit = pf.ols(write_genotypes(tmp_path / "training", ["."] * 4), Y)
    new_genotypes = write_genotypes(tmp_path / "new", ["."] * 4, loci=[*LOCI[:3], "2 300 AT A"])
    with pytest.raises(ValueError, match=r"2:200.*absent"):
        fit.predict(new_genotypes)


def test_predict_with_indistinguishable_variants_raises_value_error(tmp_path):
    fit = pf.ols(write_genotypes(tmp_path / "training", ["."] * 4), Y)
    new_genotypes = write_genotypes(tmp_path / "new", ["."] * 4, order=[0, 1, 2, 3, 3])
    with pytest.raises(ValueError, match=r"2:200.*ambiguous"):
        fit.predict(new_genotypes)


def test_predict_with_id_duplicated_in_new_data_matches_alleles(tmp_path):
    fit = pf.ols(write_genotypes(tmp_path / "training", UNIQUE_IDS, order=[0]), Y)
    new_genotypes = write_genotypes(tmp_path / "new", ["a"] * 4, order=[1, 0])
    assert_allclose(fit.predict(new_genotypes), fit.fitted)


@pytest.mark.parametrize("fitted_kind", ["genotypes", "table", "added genotypes"])
@pytest.mark.parametrize("added_kind", ["genotypes", "table"])
def test_add_with_reordered_samples_raises_value_error(tmp_path, fitted_kind, added_kind):
    genotypes = write_genotypes(tmp_path / "training", UNIQUE_IDS)
    table = pd.DataFrame(COUNTS, index=genotypes.samples, columns=UNIQUE_IDS)
    if fitted_kind == "added genotypes":
        fit = pf.ols(Z, Y).add(genotypes[:, :2])
    else:
        fit = pf.ols(genotypes[:, :2] if fitted_kind == "genotypes" else table[["a", "b"]], Y)
        fit = fit.add(Z)
    added_input = genotypes[:, 2:] if added_kind == "genotypes" else table[["c", "d"]]
    assert_allclose(fit.add(added_input).fitted, Y)
    with pytest.raises(ValueError, match="columns"):
        fit.add(added_input[::-1])


@pytest.mark.parametrize(
    ("ids", "is_added", "expected_version"),
    [
        (UNIQUE_IDS, False, 1),
        (UNIQUE_IDS, True, 2),
        (["a", "b", "c", "."], False, 2),
        (["a", "a", "c", "d"], False, 2),
    ],
)
def test_save_with_genotype_terms_writes_lowest_sufficient_format(
    tmp_path, ids, is_added, expected_version
):
    genotypes = write_genotypes(tmp_path / "training", ids)
    fit = pf.ols(Z, Y).add(genotypes) if is_added else pf.ols(genotypes, Y).add(Z)
    path = tmp_path / "model.json"
    fit.save(path)
    assert json.loads(path.read_text())["format"] == expected_version


def test_load_with_format_2_matches_variants_by_locus(tmp_path):
    model = pf.load(Path(__file__).parents[1] / "results" / "format-2.json")
    new_genotypes = write_genotypes(
        tmp_path / "new", [".", ".", "c", "."], [3, 2, 1, 0], swapped_variants=[1, 2]
    )
    assert_allclose(model.predict(new_genotypes, new_genotypes[:, :2]), Y - 4 * Z[:, 0])
