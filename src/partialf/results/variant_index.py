"""The lookup of many models' variants in one set of genotypes."""

from collections import defaultdict
from collections.abc import Iterable

from partialf.arrays import to_index_array
from partialf.inputs.encoding.matching import Matcher
from partialf.inputs.plink.frame import GenotypeFrame


class VariantIndex:
    """The columns of `frame` that have the id of a variant of any of `matchers`.

    This index avoids a linear search by each model over the ids of all variants.
    """

    def __init__(self, frame: GenotypeFrame, matchers: Iterable[Matcher]) -> None:
        self._frame = frame
        ids = {variant.id for matcher in matchers for variant in matcher.variants.values()}
        self._columns_by_id: dict[str, list[int]] = defaultdict(list)
        for column, variant_id in enumerate(frame.labels):
            if variant_id in ids:
                self._columns_by_id[variant_id].append(column)

    def select_variants(self, matcher: Matcher) -> GenotypeFrame:
        """Return a new frame that contains every variant that `matcher` could locate."""
        variants = matcher.variants
        is_located_by_id = all(
            index in variants and variants[index].locus is None
            for index in range(matcher.first_additional_index)
        )
        if not is_located_by_id:
            return self._frame.select_variants(slice(None))
        columns = {j for variant in variants.values() for j in self._columns_by_id[variant.id]}
        return self._frame.select_variants(to_index_array(sorted(columns)))
