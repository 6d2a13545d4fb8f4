"""Locating a model's inputs in new data: by label in tables, and by position in arrays."""

import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from partialf.arrays import Ints, to_index_array
from partialf.errors import Option, ParameterError
from partialf.inputs.containers.detection import create_additional_frame, create_frame
from partialf.inputs.containers.frames import Frame, InputColumns, check_aligned
from partialf.inputs.encoding.variants import Variant, VariantBlock, find_variants
from partialf.inputs.factors import Column, Labels
from partialf.inputs.labels import Names, build_ambiguity_error
from partialf.inputs.plink.frame import GenotypeFrame

_ABSENT_COLUMN = -1

type _Location = tuple[int, int]
"""The index of a frame in the new data, where 0 is X, and of a column in that frame."""


class AdditionalInput(NamedTuple):
    """An input column supplied separately from X, as a covariate or through `Fit.add`."""

    is_named: bool
    checksum: int | None = None
    """The CRC-32 of a series, whose name does not identify it because transforms preserve it."""

    def matches_column(self, frame: Frame, column: int) -> bool:
        """Return whether `column` of `frame`, which has this input's name, may supply it."""
        return self.is_named and (
            self.checksum is None or self.checksum == _compute_checksum(frame.read_column(column))
        )


def _compute_checksum(column: Column) -> int:
    if isinstance(column, Labels):
        return zlib.crc32(str(column.to_objects().tolist()).encode())
    return zlib.crc32(column.astype(np.float64).tobytes())


class InputSchema(NamedTuple):
    """The sources of a fit's inputs: the `width` columns of X, then the `additional_inputs`."""

    width: int
    is_array: bool
    term_columns: Ints
    """The sorted indices of the columns of X that any term can read."""
    na_values: Sequence[Any] | None
    additional_inputs: tuple[AdditionalInput, ...] = ()
    variant_blocks: tuple[VariantBlock, ...] = ()

    @classmethod
    def from_frame(cls, frame: Frame, term_columns: Ints) -> InputSchema:
        """Describe `frame` as the argument X."""
        is_array = isinstance(frame.labels, range)
        schema = cls(len(frame.labels), is_array, term_columns, frame.na_values)
        return schema._record_genotypes(frame, 0)

    def append_frame(self, frame: Frame, names: Names) -> InputSchema:
        """Return a copy with the columns of `frame` as additional inputs called `names`."""
        is_named = not isinstance(names, range)
        checksum = _compute_checksum(frame.read_column(0)) if is_named and frame.is_series else None
        appended_inputs = (AdditionalInput(is_named, checksum),) * len(names)
        schema = self._record_genotypes(frame, self.width + len(self.additional_inputs))
        return schema._replace(additional_inputs=self.additional_inputs + appended_inputs)

    def _record_genotypes(self, frame: Frame, start: int) -> InputSchema:
        if not isinstance(frame, GenotypeFrame):
            return self
        blocks = (*self.variant_blocks, VariantBlock.from_frame(frame, start))
        return self._replace(variant_blocks=blocks)

    def build_matcher(self, names: Names, used_inputs: list[int]) -> tuple[list[int], Matcher]:
        """Return the input indices that a model of `used_inputs` retains, and their `Matcher`.

        Unused additional inputs are retained, because unnamed inputs are matched in order.
        """
        X_columns = sorted(index for index in used_inputs if index < self.width)
        additional_count = len(self.additional_inputs)
        inputs = [*X_columns, *range(self.width, self.width + additional_count)]
        # An array of only the model's columns has no layout: its columns could be in entry order or
        # in input order, and the two orders are indistinguishable.
        layouts = {}
        for width, columns in (
            (len(self.term_columns), self.term_columns.searchsorted(X_columns).tolist()),
            (self.width, X_columns),
        ):
            layouts[width + additional_count] = [*columns, *range(width, width + additional_count)]
            layouts[width] = [*columns, *[_ABSENT_COLUMN] * additional_count]
        variants: dict[int, Variant] = {}
        for block in self.variant_blocks:
            variants |= block.select_variants(used_inputs)
        return inputs, Matcher(
            [names[index] for index in inputs],
            np.isin(inputs, used_inputs).tolist(),
            list(self.additional_inputs),
            layouts,
            len(self.term_columns),
            self.is_array,
            self.na_values,
            {i: variants[index] for i, index in enumerate(inputs) if index in variants},
        )


class Matcher(NamedTuple):
    """The rules that locate a model's inputs in new data."""

    labels: list[Hashable]
    """The input names. The additional inputs are last."""
    is_used: list[bool]
    additional_inputs: list[AdditionalInput]
    layouts: dict[int, list[int]]
    """For each accepted array column count, the column of each input, or −1 if it is absent."""
    width: int
    """The number of training columns that the terms could read."""
    is_array: bool
    na_values: Sequence[Any] | None
    variants: dict[int, Variant]
    """The variant of each used input that came from genotypes, by input index."""

    @property
    def first_additional_index(self) -> int:
        return len(self.labels) - len(self.additional_inputs)

    def build_frame(self, X: Any) -> Frame:
        """Return `X` as a `Frame`. A mapping of scalars or a series of named inputs is one row."""
        if hasattr(X, "iloc") and X.ndim == 1 and self._is_row_index(list(X.index)):
            X = X.to_dict()
        if isinstance(X, Mapping) and not hasattr(X, "shape") and not any(map(np.ndim, X.values())):
            X = [X]
        frame = create_frame(X, "X")
        frame.na_values = self.na_values
        if (
            not self.is_array
            and getattr(X, "ndim", 0) == 2
            and hasattr(X, "indexes")
            and X.dims[1] in X.indexes
        ):
            frame.labels = X.indexes[X.dims[1]].tolist()  # An xarray with column coordinates.
        return frame

    def _is_row_index(self, keys: list[Hashable]) -> bool:
        """Return whether a series with the index `keys` is one row rather than one column."""
        if all(isinstance(key, int) for key in keys) and 1 in self.layouts and self.width == 1:
            return False
        if self.is_array and len(keys) == self.width > 1:
            return True
        return any(label in keys for label in self.labels) or (
            not self.labels and isinstance(keys[0], str)
        )

    def match_inputs(self, X: Any, covariates: Any) -> InputColumns:
        """Return the model's inputs from the arguments of `Predictor.predict`."""
        X_frame = self.build_frame(X)
        covariate_frames = self._build_covariate_frames(covariates)
        check_aligned(
            {"X": X_frame} | {f"covariates[{i}]": f for i, f in enumerate(covariate_frames)}
        )
        frames = [X_frame, *covariate_frames]
        locations = {
            input_index: (0, column)
            for input_index, column in enumerate(self._locate_in_X(X_frame))
            if column != _ABSENT_COLUMN
        }
        locations |= self._locate_in_covariates(covariate_frames)
        if self.variants:
            locations = self._locate_variants(frames, locations)
        for input_index, is_used in enumerate(self.is_used):
            if is_used and input_index not in locations:
                raise self._build_absent_input_error(input_index)

        frame_starts = np.cumsum([0, *(len(frame.labels) for frame in frames)])
        columns = [_ABSENT_COLUMN] * len(self.labels)
        for input_index, (frame_index, column) in locations.items():
            columns[input_index] = frame_starts.item(frame_index) + column
            frame = frames[frame_index]
            if isinstance(frame, GenotypeFrame) and input_index in self.variants:
                variant = self.variants[input_index]
                frame.set_variant_coding(column, variant.alleles, variant.is_haploid)
        return InputColumns(frames, to_index_array(columns))

    def _build_covariate_frames(self, covariates: Any) -> list[Frame]:
        is_list_of_inputs = isinstance(covariates, list | tuple) and not any(
            isinstance(item, float | Mapping) for item in covariates
        )
        return [
            self.build_frame(item)
            if isinstance(item, Mapping)
            else create_additional_frame(item, "covariates", self.na_values)
            for item in (covariates if is_list_of_inputs else [covariates])
            if not (item is None or np.isscalar(item))
        ]

    def _build_absent_input_error(self, input_index: int) -> ValueError:
        name = self.variants.get(input_index) or repr(self.labels[input_index])
        problem = f"The model requires column {name}, which is absent from the new data."
        if input_index < self.first_additional_index:
            return ValueError(f"{problem} Include the column in X.")
        return ParameterError(
            t"{problem} The column was supplied separately from X, so pass it in "
            t"{Option('covariates')}."
        )

    def _locate_in_X(self, frame: Frame) -> list[int]:
        """Return the column of `frame` for each input, or −1 if it is absent."""
        labels = frame.labels
        width = len(labels)
        if not isinstance(labels, range):
            columns = self._locate_by_label(frame)
            # A model fitted to an array matches by label only if the labels are column indices.
            are_indices = all(isinstance(x, int) and 0 <= x < max(self.layouts) for x in labels)
            if not (self.is_array and any(self.is_used)) or (
                are_indices and labels != list(range(width))
            ):
                return columns
        if width not in self.layouts:
            raise ValueError(
                f"X has {width:,} columns, but the model was fitted to {self.width:,}. Pass all "
                "training columns in their original order, including columns that were not "
                "selected. A single row must have the shape (1, columns)."
            )
        return self.layouts[width]

    def _locate_by_label(self, frame: Frame) -> list[int]:
        columns_by_label = {label: column for column, label in enumerate(frame.labels)}
        if not all(label in columns_by_label for label in self.labels):
            # A saved model stores labels such as timestamps as strings.
            columns_by_label = {
                str(label): column
                for label, column in columns_by_label.items()
                if not isinstance(label, str | int)
            } | columns_by_label
        columns = [columns_by_label.get(label, _ABSENT_COLUMN) for label in self.labels]
        if len(columns_by_label) < len(frame.labels):
            columns = self._resolve_duplicate_labels(frame, columns)
        for index, additional_input in enumerate(
            self.additional_inputs, self.first_additional_index
        ):
            if columns[index] != _ABSENT_COLUMN and not additional_input.matches_column(
                frame, columns[index]
            ):
                columns[index] = _ABSENT_COLUMN
        return columns

    def _resolve_duplicate_labels(self, frame: Frame, columns: list[int]) -> list[int]:
        """Locate duplicate labels by position, which requires the training column layout."""
        labels = list(frame.labels)
        layout = self.layouts.get(len(labels))
        resolved_columns = columns.copy()
        for input_index, label in enumerate(self.labels):
            if isinstance(frame, GenotypeFrame) and input_index in self.variants:
                continue
            if (count := labels.count(label)) > 1:
                if not (layout and labels[layout[input_index]] == label):
                    raise build_ambiguity_error(label, count, "column")
                resolved_columns[input_index] = layout[input_index]
        return resolved_columns

    def _locate_in_covariates(self, frames: list[Frame]) -> dict[int, _Location]:
        """Locate the additional inputs: by label if both sides are labelled, else in order."""
        unmatched_columns = {
            (frame_index, column): None if isinstance(frame.labels, range) or label == "" else label
            for frame_index, frame in enumerate(frames, 1)
            for column, label in enumerate(frame.labels)
        }
        additional_inputs = dict(enumerate(self.additional_inputs, self.first_additional_index))
        locations = {}
        for input_index, additional_input in additional_inputs.items():
            if not additional_input.is_named:
                continue
            name = self.labels[input_index]
            # A name that collided with another input has a suffix such as " (2)".
            names = (name, re.sub(r" \(\d+\)$", "", str(name)))
            matches = (location for location, label in unmatched_columns.items() if label in names)
            if location := next(matches, None):
                locations[input_index] = location
                del unmatched_columns[location]
        unmatched_inputs = [index for index in additional_inputs if index not in locations]
        if len(unmatched_inputs) == len(unmatched_columns):
            for input_index, location in zip(unmatched_inputs, unmatched_columns, strict=True):
                is_named = additional_inputs[input_index].is_named
                if unmatched_columns[location] is None or not is_named:
                    locations[input_index] = location
        return locations

    def _locate_variants(
        self, frames: list[Frame], label_locations: dict[int, _Location]
    ) -> dict[int, _Location]:
        """Return `label_locations` with the variants in genotype frames located by identity."""
        locations = {
            input_index: location
            for input_index, location in label_locations.items()
            if not (input_index in self.variants and isinstance(frames[location[0]], GenotypeFrame))
        }
        # X is searched last, so that a variant in covariates takes precedence.
        for frame_index in (*range(1, len(frames)), 0):
            frame = frames[frame_index]
            if not isinstance(frame, GenotypeFrame):
                continue
            is_X = frame_index == 0
            variants = {
                input_index: variant
                for input_index, variant in self.variants.items()
                if input_index not in locations
                and (is_X or input_index >= self.first_additional_index)
            }
            layout = self.layouts.get(len(frame.labels)) if is_X else None
            assigned_locations = set(locations.values())
            for input_index, column in find_variants(frame, variants, layout).items():
                if (
                    frame_index,
                    column,
                ) not in assigned_locations:  # A column supplies at most one input.
                    assigned_locations.add((frame_index, column))
                    locations[input_index] = (frame_index, column)
        return locations
