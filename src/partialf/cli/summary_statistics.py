"""Conversion of a screen's table to the data file of GWAS-SSF 1.1."""

import re
import warnings
from typing import Any

import numpy as np

import partialf as pf
from partialf.arrays import Floats
from partialf.cli.messages import print_note
from partialf.inputs.plink.chromosomes import HUMAN_AUTOSOME_COUNT

# The pseudo-autosomal regions have positions on chromosome X.
_CHROMOSOME_CODES = frozendict(
    {str(number): number for number in range(1, HUMAN_AUTOSOME_COUNT + 1)}
    | {"X": 23, "XY": 23, "PAR1": 23, "PAR2": 23, "Y": 24, "MT": 25}
)
_ALLELE_PATTERN = re.compile("[ACGT]+")
_RSID_PATTERN = re.compile("rs[0-9]+")


def convert_to_gwas_ssf(tests: pf.Table) -> pf.Table:
    """Return the rows of `tests` with the columns of GWAS-SSF, by chromosome and position.

    The mandatory fields cannot be missing, so variants without a test or without a chromosome code
    are omitted, and counted in a note.
    """
    for name in set(tests["chrom"].tolist()):
        if name.isdecimal() and int(name) > HUMAN_AUTOSOME_COUNT:
            raise ValueError(
                f"--format gwas-ssf allows {HUMAN_AUTOSOME_COUNT} autosomes, since it codes X, Y "
                f"and MT as 23 to 25; got autosome {name}. Use --format tsv."
            )
    codes = np.array([_CHROMOSOME_CODES.get(name, 0) for name in tests["chrom"].tolist()], np.int64)
    is_tested = ~np.isnan(tests["pvalue"])
    indices = np.flatnonzero(is_tested & (codes > 0))
    if len(indices) < len(tests):
        print_note(
            f"The summary statistics omit {np.count_nonzero(~is_tested):,} variants that could not "
            f"be tested, and {np.count_nonzero(is_tested & (codes == 0)):,} on unplaced contigs."
        )
    indices = indices[np.lexsort((tests["pos"][indices], codes[indices]))]
    tests = tests[indices]
    _warn_of_invalid_variants(tests)
    rsids = [term if _RSID_PATTERN.fullmatch(term) else "#NA" for term in tests["term"].tolist()]
    columns = {
        "chromosome": codes[indices],
        "base_pair_location": tests["pos"],
        "effect_allele": tests["allele"],
        "other_allele": tests["other_allele"],
        "beta": tests["coef"],
        "standard_error": tests["stderr"],
        "effect_allele_frequency": tests["frequency"],
        "p_value": _replace_underflows(tests["pvalue"], tests["log10_pvalue"]),
        "rsid": np.array(rsids, object),
        "n": tests["n_obs"],
        "term": tests["term"],
        "calibrated_pvalue": _replace_underflows(
            tests["calibrated_pvalue"], tests["log10_calibrated_pvalue"]
        ),
    }
    columns |= {name: tests[name] for name in ("fwer_pvalue", "adjusted_pvalue") if name in tests}
    return pf.Table(columns, tests.note)


def _replace_underflows(pvalues: Floats, log10_pvalues: Floats) -> Any:
    """Return `pvalues`, with text such as "3.2e-412" for each value below the range of float64."""
    is_underflow = (pvalues < np.finfo(np.float64).tiny) & np.isfinite(log10_pvalues)
    if not is_underflow.any():
        return pvalues
    values = pvalues.astype(object)
    values[is_underflow] = [
        f"{10 ** (logarithm % 1):.10g}e{logarithm // 1:.0f}"
        for logarithm in log10_pvalues[is_underflow].tolist()
    ]
    return values


def _warn_of_invalid_variants(tests: pf.Table) -> None:
    """Warn if a position or an allele in `tests` violates the specification."""
    is_invalid = tests["pos"] < 1
    for name in ("allele", "other_allele"):
        alleles = tests[name].tolist()
        if invalid_alleles := {x for x in set(alleles) if not _ALLELE_PATTERN.fullmatch(x)}:
            is_invalid |= np.array([allele in invalid_alleles for allele in alleles])
    if is_invalid.any():
        (row,) = tests[int(is_invalid.argmax())]
        warnings.warn(
            f"GWAS-SSF requires positive positions and alleles of A, C, G and T; got "
            f"{np.count_nonzero(is_invalid):,} other variants, such as {row['term']!r} at "
            f"{row['pos']} with {row['allele']}/{row['other_allele']}. They were written "
            "unchanged. Correct them, or omit them with --extract, before a submission.",
            stacklevel=1,
        )
