"""The three files of a PLINK 1 or PLINK 2 fileset, and their consistency checks."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from partialf.arrays import Flags, Ints
from partialf.inputs.plink.text_files import SampleFile, VariantFile
from partialf.sources.base import ColumnSource
from partialf.sources.packed import PackedSource
from partialf.sources.pgen import PgenFile, PgenSource

_MAGIC_NUMBER = b"\x6c\x1b"
_VARIANT_MAJOR_MODE = b"\x01"
_HEADER_BYTES = 3
_SAMPLES_PER_BYTE = 4
# Maximum number of variants whose padding bits are checked. Each check reads one memory page.
_MAX_PADDING_CHECKS = 256


class Fileset(ABC):
    """The genotype file, the `variants` and the `samples` that share the prefix of `path`."""

    suffixes: ClassVar[tuple[str, str, str]]
    """The suffixes of the genotype file, the variant file and the sample file."""

    def __init__(self, path: Path) -> None:
        uncompressed_path = path.with_suffix("") if path.suffix == ".zst" else path
        has_suffix = uncompressed_path.suffix in self.suffixes
        self.prefix = uncompressed_path.with_suffix("") if has_suffix else path
        self.paths = tuple(map(self._find_file, self.suffixes))
        self.variants = VariantFile(self.paths[1])
        self.samples = SampleFile(self.paths[2])

    def _find_file(self, suffix: str) -> Path:
        """Return the path of the file with `suffix`. PLINK 2 may compress a .pvar file."""
        path, compressed_path = Path(f"{self.prefix}{suffix}"), Path(f"{self.prefix}{suffix}.zst")
        if path.is_file():
            return path
        if suffix == ".pvar" and compressed_path.is_file():
            return compressed_path
        raise FileNotFoundError(
            f"{path} does not exist. Genotypes require the files {', '.join(self.suffixes)} with "
            f"the same prefix. Convert other formats with plink2 --make-{self.suffixes[0][1:]}."
        )

    @abstractmethod
    def create_source(self, variants: Ints, samples: Ints, is_swapped: Flags) -> ColumnSource:
        """Return the diploid allele counts at the file indices `variants` and `samples`.

        The variants that `is_swapped` marks count their other allele.
        """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths[0],)


class BedFileset(Fileset):
    """A PLINK 1 fileset. Its .bed file is memory-mapped, with four samples per byte."""

    suffixes = (".bed", ".bim", ".fam")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        bed_path, variant_count, sample_count = (
            self.paths[0],
            self.variants.count,
            self.samples.count,
        )
        _check_header(bed_path)
        shape = variant_count, -(-sample_count // _SAMPLES_PER_BYTE)
        expected_size = _HEADER_BYTES + shape[0] * shape[1]
        if bed_path.stat().st_size != expected_size or 0 in shape:
            raise ValueError(
                f"{bed_path} has the wrong size: got {bed_path.stat().st_size:,} bytes, but the "
                f"{variant_count:,} variants of its .bim and the {sample_count:,} samples of "
                f"its .fam require {expected_size:,}, and both counts must be positive. Check "
                "that no file is truncated and that all three belong to one fileset."
            )
        self._packed = np.asarray(np.memmap(bed_path, np.uint8, "r", _HEADER_BYTES, shape))
        self._check_padding()

    def _check_padding(self) -> None:
        """Raise ValueError if nonzero padding bits in the .bed indicate missing .fam lines.

        The file size check cannot detect missing lines that leave the bytes per variant unchanged.
        """
        used_bit_count = 2 * (self.samples.count % _SAMPLES_PER_BYTE)
        if not used_bit_count:
            return
        stride = -(-self.variants.count // _MAX_PADDING_CHECKS)
        if (self._packed[::stride, -1] >> used_bit_count).any():
            raise ValueError(
                f"{self.prefix}.fam must list every sample of {self.prefix}.bed; got "
                f"{self.samples.count:,} lines, but the .bed has nonzero padding bits after that "
                "many samples. Restore the missing lines, and remove samples with plink2 --remove."
            )

    def create_source(self, variants: Ints, samples: Ints, is_swapped: Flags) -> PackedSource:
        return PackedSource(self._packed, variants, samples, is_swapped)


class PgenFileset(Fileset):
    """A PLINK 2 fileset, whose .pgen file may contain dosages."""

    suffixes = (".pgen", ".pvar", ".psam")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        alternate_alleles = self.variants.read_field("ALT")
        allele_counts = np.array([2 + alleles.count(",") for alleles in alternate_alleles])
        self._file = PgenFile(self.paths[0], self.samples.count, allele_counts)

    def create_source(self, variants: Ints, samples: Ints, is_swapped: Flags) -> PgenSource:
        return PgenSource(self._file, variants, samples, is_swapped)


def _check_header(path: Path) -> None:
    with path.open("rb") as file:
        magic_number = file.read(len(_MAGIC_NUMBER))
        mode = file.read(1)
    if magic_number != _MAGIC_NUMBER:
        raise ValueError(
            f"{path} must start with the PLINK 1 magic number {_MAGIC_NUMBER.hex()}; got "
            f"{magic_number.hex()!r}. Write it with plink2 --make-bed."
        )
    if mode != _VARIANT_MAJOR_MODE:
        raise ValueError(
            f"{path} must be in variant-major mode (01); got mode {mode.hex()!r}. Convert it with "
            "plink --make-bed."
        )
