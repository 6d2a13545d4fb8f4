"""Lists of sample ids, and the join of two tables on those ids."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from partialf.arrays import Ints
from partialf.cli.columns import ColumnRequest, is_id_name
from partialf.cli.delimited import translate_read_errors
from partialf.cli.messages import print_note


class SampleMatches(NamedTuple):
    """The row index of each joined sample in the reference table and in the other table."""

    reference_indices: Ints
    row_indices: Ints


def read_sample_ids(path: str) -> Any:
    """Return the columns IID and, if present, FID of a list such as PLINK's ``.rel.id``.

    Without a header, a line has an IID, or it starts with an FID and an IID.
    """
    with translate_read_errors(path, None):
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    rows = [fields for line in lines if (fields := line.split())]
    names = ["FID", "IID"] if rows and len(rows[0]) > 1 else ["IID"]
    if rows and any(map(is_id_name, rows[0])):
        names = ColumnRequest(has_sample_ids=True).normalize_header(rows.pop(0))
    index_by_name = {name: names.index(name) for name in ("FID", "IID") if name in names}
    if not rows or "IID" not in names or min(map(len, rows)) <= max(index_by_name.values()):
        raise ValueError(
            f"Every line of {path} must have an IID, or every line an FID and an IID; got "
            f"{min(rows, key=len, default='no sample')}. Separate the ids with spaces or tabs."
        )
    return pd.DataFrame({name: [row[j] for row in rows] for name, j in index_by_name.items()})


def require_sample_ids(table: Any, name: str) -> None:
    """Raise ValueError unless `table`, from the file `name`, has the column IID."""
    if "IID" not in table:
        raise ValueError(
            f"A join by id requires the sample ids in a column IID of {name}. Its first columns "
            f"are {table.columns[:6].tolist()}. Add that column, or rename the column of ids to "
            "IID. Integer ids in unnamed row labels require that name too."
        )


def match_samples(reference: Any, reference_name: str, table: Any, name: str) -> SampleMatches:
    """Join `table` to `reference` on IID, and on FID if both have it, in the order of `reference`.

    `reference_name` is a plural noun such as "genotypes", and `name` identifies the file of
    `table`. A note counts the unmatched rows. No match, or an ambiguous one, raises ValueError.
    """
    require_sample_ids(table, name)
    keys = [key for key in ("FID", "IID") if key in reference and key in table]
    reference_ids, table_ids = (
        ids[keys].astype(str).reset_index(drop=True) for ids in (reference, table)
    )
    pairs = (
        reference_ids.reset_index(names="reference_index")
        .dropna()
        .merge(table_ids.reset_index(names="row_index"))
    )
    if pairs.empty:
        raise ValueError(
            f"No row of {name} matches the {' and '.join(keys)} of a sample with {reference_name}. "
            f"{name} starts with {table_ids.head(1).to_numpy().ravel().tolist()}, and the "
            f"{reference_name} with {reference_ids.head(1).to_numpy().ravel().tolist()}. Use the "
            "same ids in both."
        )
    for index_column, source in (("reference_index", name), ("row_index", f"the {reference_name}")):
        duplicate_ids = pairs["IID"][pairs[index_column].duplicated()]
        if len(duplicate_ids):
            fix = "Remove the duplicates" if "FID" in keys else "Remove them, or add a column FID"
            raise ValueError(
                f"The sample id {duplicate_ids.iloc[0]!r} is ambiguous: it has several rows in "
                f"{source}. {fix}."
            )
    if len(pairs) < max(len(table), len(reference)):
        print_note(
            f"Joined {len(pairs):,} rows by id. Omitted {len(table) - len(pairs):,} rows of {name} "
            f"without {reference_name}, and {len(reference) - len(pairs):,} samples that are not "
            f"in {name}."
        )
    return SampleMatches(pairs["reference_index"].to_numpy(), pairs["row_index"].to_numpy())
