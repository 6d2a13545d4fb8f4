"""The reader for relationship matrices, in the layouts that PLINK, GCTA and GEMMA write."""

from compression import gzip, zstd
from pathlib import Path
from typing import Any

import numpy as np

from partialf.arrays import Floats
from partialf.cli.delimited import translate_read_errors

_DECOMPRESSORS: frozendict[str, Any] = frozendict({".gz": gzip.open, ".zst": zstd.open})
# A line of a GCTA list has two one-based sample indices, a variant count and the relationship.
_LIST_FIELD_COUNT = 4
# KING's coefficient is half of the relationship, and its triangular layout omits the diagonal.
_KING_DIAGONAL = 0.5
_VARIANT_COUNT_SUFFIX = ".grm.N.bin"


def _get_base_path(path: str) -> Path:
    """Return `path` without a suffix for its encoding, as in x.rel for x.rel.bin."""
    return Path(path).with_suffix("") if path.endswith((".bin", *_DECOMPRESSORS)) else Path(path)


def find_id_file(path: str) -> str | None:
    """Return the path of the .id file of the matrix at `path`, or None if it does not exist."""
    id_path = Path(f"{_get_base_path(path)}.id")
    return str(id_path) if id_path.is_file() else None


def check_kinship_path(path: str) -> None:
    """Raise ValueError if `path` does not exist, or is GCTA's file of variant counts."""
    if path.endswith(_VARIANT_COUNT_SUFFIX):
        raise ValueError(
            f"--kinship must be a relationship matrix; got {path}, which has the variant count of "
            f"each pair. Pass {path.removesuffix(_VARIANT_COUNT_SUFFIX)}.grm.bin."
        )
    if not Path(path).exists():
        raise ValueError(
            f"--kinship must be the path of a matrix file; got {path}, which does not exist. "
            "Include the suffix, such as .grm.bin or .rel."
        )


def read_kinship(path: str, sample_count: int) -> Floats:
    """Return the symmetric matrix at `path`, of shape (`sample_count`, `sample_count`)."""
    is_king = _get_base_path(path).suffix == ".king"
    triangle_mask = np.tri(sample_count, k=-1 if is_king else 0, dtype=np.bool_)
    triangle_size = int(triangle_mask.sum())
    if path.endswith(".bin"):
        values = _read_binary(path, (sample_count**2, triangle_size))
    else:
        values = _read_text(path)

    if len(values) == sample_count**2:
        matrix = values.reshape(sample_count, sample_count)
    elif len(values) == triangle_size:
        matrix = np.eye(sample_count) * _KING_DIAGONAL
        matrix[triangle_mask] = values
    else:
        sample_source = find_id_file(path) or "FILE, or of the .fam with genotypes"
        raise ValueError(
            f"--kinship {path} must have shape {(sample_count, sample_count)} or be its lower "
            f"triangle, with one row for each row of {sample_source}; got {len(values):,} values. "
            "Compute it for exactly those samples, and keep PLINK's .id file in its directory."
        )
    if not np.triu(matrix, 1).any():
        matrix += np.tril(matrix, -1).T
    return 2 * matrix if is_king else matrix


def _read_binary(path: str, valid_sizes: tuple[int, ...]) -> Floats:
    """Return the float64 or float32 values at `path`, whose count is one of `valid_sizes`."""
    is_float64 = Path(path).stat().st_size / 8 in valid_sizes
    return np.fromfile(path, "<f8" if is_float64 else "<f4").astype(np.float64, copy=False)


def _read_text(path: str) -> Floats:
    """Return the row-major values of the square matrix, lower triangle or GCTA list at `path`."""
    open_file = _DECOMPRESSORS.get(Path(path).suffix, open)
    with translate_read_errors(path, None), open_file(path, "rt", encoding="utf-8-sig") as file:
        lines = list(filter(str.strip, file))
    try:
        first_fields = lines[0].split() if lines else []
        if len(first_fields) == _LIST_FIELD_COUNT and _get_base_path(path).suffix == ".grm":
            return np.loadtxt(lines, usecols=_LIST_FIELD_COUNT - 1, ndmin=1)
        rows = [np.array(line.split(), np.float64) for line in lines]
    except ValueError as error:
        raise ValueError(
            f"--kinship {path} must contain only numbers, separated by spaces or tabs, without "
            f"labels: {str(error).rstrip('.')}. Remove any header row and id columns."
        ) from error
    lengths = [len(row) for row in rows]
    if lengths not in ([len(rows)] * len(rows), list(range(1, len(rows) + 1))) or not rows:
        raise ValueError(
            f"--kinship {path} must be a square matrix or a lower triangle; got {len(rows):,} rows "
            f"whose lengths start with {lengths[:3]}. Write it with plink2 --make-rel."
        )
    return np.concatenate(rows)
