"""Validation of the output paths, before any computation."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import partialf as pf
from partialf.cli.flags import Flags
from partialf.extras import import_optional
lazy from partialf.cli.kinship import check_kinship_path, find_id_file

_INPUT_FIELDS = (
    *("file", "model", "phenotype_bed", "kinship", "genotype_file"),
    *("variant_positions", "keep_samples", "extract", "windows", "exclude_windows", "cis_results"),
)

type FileIdentity = tuple[int, int] | Path
"""The device and inode of a file, or the resolved path of one that does not exist yet."""


def check_output_paths(flags: Flags, genotypes: pf.Genotypes | None) -> None:
    """Raise ValueError if an output is the same file as an input or as another output."""
    descriptions: dict[FileIdentity, str] = {
        (status.st_dev, status.st_ino): f"the input {name}"
        for name, status in _stat_inputs(flags, genotypes)
        if stat.S_ISREG(status.st_mode)
    }
    outputs = {"--output": flags.output, "--save": flags.save, "--plot": flags.plot}
    for flag, path in outputs.items():
        if not path:
            continue
        identity = _get_file_identity(Path(path))
        if identity in descriptions:
            raise ValueError(
                f"{flag} {path} would overwrite {descriptions[identity]}. Use a different path."
            )
        descriptions[identity] = f"the file of {flag}"


def check_plot_format(path: str) -> None:
    """Raise ValueError if Matplotlib has no format for the suffix of `path`."""
    canvas_class = import_optional("matplotlib.backend_bases", "plot").FigureCanvasBase
    if Path(path).suffix[1:].lower() not in canvas_class.get_supported_filetypes():
        raise ValueError(
            f"--plot must have a suffix such as .png, .pdf or .svg; got {path}. Change the suffix."
        )


def _get_file_identity(path: Path) -> FileIdentity:
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino


def _stat_inputs(
    flags: Flags, genotypes: pf.Genotypes | None
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the name and status of each input file. A missing file raises FileNotFoundError."""
    paths = [getattr(flags, name) for name in _INPUT_FIELDS]
    paths += flags.covariate_file
    if flags.kinship:
        check_kinship_path(flags.kinship)
        paths.append(find_id_file(flags.kinship))
    if genotypes is not None:
        paths += map(str, genotypes.paths)
    for path in filter(None, paths):
        if path == "-":
            with suppress(OSError):  # An in-memory stream has no file descriptor.
                yield "on standard input", os.fstat(sys.stdin.fileno())
            continue
        yield path, os.stat(path)
        for member in Path(path).rglob("*"):  # A Parquet data set can be a directory.
            yield str(member), member.stat()
