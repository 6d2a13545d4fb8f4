"""Conversion between one `Predictor` and its JSON object, with the schema in `docs/saving.md`.

Every release must read all earlier formats, so keys are literals and never derive from field names.
"""

from math import isfinite
from typing import Any

import numpy as np

from partialf.arrays import Floats, to_index_array
from partialf.inference.prediction import AliasingConstraints, LinearPredictor
from partialf.inputs.containers.frames import ArrayFrame, InputColumns
from partialf.inputs.containers.times import Times
from partialf.inputs.encoding.encoder import Encoder
from partialf.inputs.encoding.matching import AdditionalInput, Matcher
from partialf.inputs.encoding.variables import TIME_INPUT, TIME_SOURCES, Product, Variable
from partialf.inputs.encoding.variants import Variant
from partialf.inputs.factors import Factor
from partialf.matrix.terms import Terms
from partialf.results.predictor import Predictor, ResidualScale
from partialf.results.table import Table, to_object_array
lazy from partialf.inputs.formula.code import Code


def get_min_format(predictor: Predictor, model: dict[str, Any]) -> int:
    """Return the lowest format that can represent `predictor`, whose JSON object is `model`."""
    # A reader of format 2 would code a haploid variant from 0 to 2.
    if any(variant.is_haploid for variant in predictor._matcher.variants.values()):
        return 3
    # A reader of format 1 would ignore the keys "variants" and "time".
    has_lags = any("time" in variable for variable in model["variables"])
    return 2 if has_lags or "variants" in model["inputs"] else 1


def _check_expressions(encoder: Encoder) -> None:
    """Evaluate each expression on a row of NaN, which rejects operations outside the allowlist."""
    frame = ArrayFrame(np.full((1, len(encoder.input_names)), np.nan), "X")
    nan_row = InputColumns([frame], times=Times.from_row_order(1))
    for variable in encoder.variables:
        value: Any = variable.evaluate(nan_row, None)
        if not variable.factor and value.shape[1] != variable.width:
            raise ValueError(
                f"{variable.name} must have {variable.width} columns; got {value.shape[1]}"
            )


def convert_to_json(value: Any) -> Any:
    """Convert `value` to JSON types. Tuples map to lists, and unsupported objects to strings."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and np.isfinite(value).all():
        return value.tolist()
    if isinstance(value, dict):
        return {str(key): convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [convert_to_json(item) for item in value]
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float) and not isfinite(value):
        return None if value != value else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def deserialize_label(value: Any) -> Any:
    """Restore a label from JSON, in which a tuple is a list."""
    return tuple(map(deserialize_label, value)) if isinstance(value, list) else value


def serialize_predictor(predictor: Predictor) -> dict[str, Any]:
    """Return the JSON object of `predictor`, before `convert_to_json`."""
    encoder = predictor._encoder
    _check_expressions(encoder)
    matcher = predictor._matcher
    linear_predictor = predictor._linear_predictor
    table = predictor.coefficients
    scale = predictor._residual_scale
    variables = {variable: index for index, variable in enumerate(encoder.variables)}

    def serialize_block(block: int) -> dict[str, Any]:
        if block >= 0:
            return {"input": block}
        product = encoder.products[~block]
        return {"variables": [variables[v] for v in product.variables], "codings": product.codings}

    return {
        "response": predictor.response,
        "coefficients": {name: table[name] for name in table.columns},
        "note": table.note,
        "inputs": {
            "labels": matcher.labels,
            "used": matcher.is_used,
            "further": [
                {"named": additional_input.is_named, "checksum": additional_input.checksum}
                for additional_input in matcher.additional_inputs
            ],
            "layouts": matcher.layouts,
            "width": matcher.width,
            "is_array": matcher.is_array,
            "na_values": matcher.na_values,
            "missing": encoder.missing,
            "means": encoder.means,
            **_serialize_variants(matcher),
        },
        "variables": list(map(_serialize_variable, variables)),
        "terms": [
            {
                "label": label,
                "parts": list(map(serialize_block, encoder.get_blocks([term]))),
            }
            for term, label in enumerate(encoder.labels)
        ],
        "model": {
            "centre": linear_predictor.centre,
            "level": linear_predictor.mean_response,
            "slopes": linear_predictor.slopes,
            "offset": linear_predictor.variance_offset,
            "root": linear_predictor.variance_factor,
            "aliases": linear_predictor.constraints
            and {
                "matrix": linear_predictor.constraints.matrix,
                "slack": linear_predictor.constraints.tolerances,
                "spread": linear_predictor.constraints.column_scales,
            },
        },
        "noise": scale
        and {"rse": scale.rse, "df_resid": scale.df_resid, "weighted": scale.is_weighted},
    }


def _serialize_variants(matcher: Matcher) -> dict[str, Any]:
    """Return the key `alleles` of format 1 if it suffices, otherwise `variants` of format 2."""
    variants = matcher.variants
    if not variants:
        return {}
    if max(variants) < matcher.first_additional_index and not any(
        variant.locus or variant.is_haploid for variant in variants.values()
    ):
        return {"alleles": [variant.alleles for variant in variants.values()]}
    return {
        "variants": [
            {"input": index, "id": variant.id, "alleles": variant.alleles, "locus": variant.locus}
            | ({"is_haploid": True} if variant.is_haploid else {})
            for index, variant in variants.items()
        ]
    }


def _deserialize_variants(inputs: dict[str, Any]) -> dict[int, Variant]:
    variants = {
        index: Variant(inputs["labels"][index], alleles)
        for index, alleles in enumerate(inputs.get("alleles", ()))
    }
    for entry in inputs.get("variants", ()):
        locus = entry["locus"] and (str(entry["locus"][0]), int(entry["locus"][1]))
        index = _check_index(entry["input"], "inputs.variants[].input", len(inputs["labels"]))
        variants[index] = Variant(entry["id"], entry["alleles"], locus, "is_haploid" in entry)
    return variants


def _serialize_variable(variable: Variable) -> dict[str, Any]:
    code = variable.code
    factor = variable.factor
    return {
        "name": variable.name,
        "inputs": variable.inputs,
        "code": code and code.text,
        "states": code.states if code else [],
        "width": variable.width,
        "factor": factor
        and {"levels": factor.levels, "shares": factor.proportions, "contrasts": factor.contrasts},
        **({"time": variable.time_source} if variable.time_source else {}),
    }


def deserialize_array(values: Any, key: str, *shape: int) -> Floats:
    """Return the `values` of `key` as a finite float64 array of `shape`, whose sizes may be −1."""
    array = np.array(values, np.float64)
    if not array.size and -1 in shape:
        return np.empty([max(size, 0) for size in shape])
    if not np.isfinite(array).all():
        raise ValueError(
            f"{key} must be finite; got {np.count_nonzero(~np.isfinite(array)):,} null or infinite "
            "values"
        )
    return array.reshape(shape)


def _check_index(index: Any, key: str, count: int) -> int:
    if index not in range(count):
        raise ValueError(f"{key} must be in [0, {count}); got {index!r}")
    return int(index)


def deserialize_predictor(document: dict[str, Any]) -> Predictor:
    """Return the predictor of the JSON object `document`, after validating its expressions."""
    inputs = document["inputs"]
    model = document["model"]
    labels = list(map(deserialize_label, inputs["labels"]))
    variables = [_deserialize_variable(entry, len(labels)) for entry in document["variables"]]
    blocks = []
    products: list[Product] = []
    for term in document["terms"]:
        for entry in term["parts"]:
            if "input" in entry:
                blocks.append(_check_index(entry["input"], "terms[].parts[].input", len(labels)))
            else:
                blocks.append(~len(products))
                operands = tuple(variables[index] for index in entry["variables"])
                products.append(Product(operands, tuple(entry["codings"])))
    starts = np.cumsum([0, *(len(term["parts"]) for term in document["terms"])])
    means = (
        None
        if inputs["means"] is None
        else deserialize_array(inputs["means"], "inputs.means", len(labels))
    )
    names = [deserialize_label(term["label"]) for term in document["terms"]]
    encoder = Encoder(
        labels,
        names,
        to_index_array(blocks),
        Terms(len(names), starts),
        products,
        inputs["missing"],
        means,
    )
    matcher = Matcher(
        labels,
        inputs["used"],
        [AdditionalInput(entry["named"], entry["checksum"]) for entry in inputs["further"]],
        {int(width): layout for width, layout in inputs["layouts"].items()},
        inputs["width"],
        inputs["is_array"],
        inputs["na_values"],
        _deserialize_variants(inputs),
    )
    width = int(encoder.block_widths.sum())
    aliases = model["aliases"]
    if aliases:
        matrix = deserialize_array(aliases["matrix"], "model.aliases.matrix", -1, width)
        aliases = AliasingConstraints(
            matrix,
            deserialize_array(aliases["slack"], "model.aliases.slack", len(matrix)),
            deserialize_array(aliases["spread"], "model.aliases.spread", width),
        )
    centre = deserialize_array(model["centre"], "model.centre", width)
    slopes = deserialize_array(model["slopes"], "model.slopes", width)
    linear_predictor = LinearPredictor(
        centre,
        float(model["level"]),
        slopes,
        deserialize_array(model["offset"], "model.offset", -1),
        deserialize_array(model["root"], "model.root", len(model["offset"]), width),
        aliases,
    )
    columns = document["coefficients"]
    numeric_columns = {
        name: np.array(columns[name], np.float64) for name in columns if name != "column"
    }
    table = Table(
        {
            "column": to_object_array(list(map(deserialize_label, columns["column"]))),
            **numeric_columns,
        },
        document["note"],
    )
    scale = document["noise"]
    scale = scale and ResidualScale(
        float(scale["rse"]), float(scale["df_resid"]), bool(scale["weighted"])
    )
    _check_expressions(encoder)
    return Predictor(document["response"], table, encoder, matcher, linear_predictor, scale)


def _deserialize_variable(entry: dict[str, Any], input_count: int) -> Variable:
    inputs = {
        name: _check_index(index, "variables[].inputs", input_count)
        for name, index in entry["inputs"].items()
    }
    variable = Variable(deserialize_label(entry["name"]), inputs, width=int(entry["width"]))
    if entry["code"] is not None:
        variable.code = Code(entry["code"], list(map(_deserialize_state, entry["states"])))
    if "time" in entry:
        variable.time_source = entry["time"]
        if entry["time"] not in TIME_SOURCES or (entry["time"] == "column") != (
            TIME_INPUT in inputs
        ):
            raise ValueError(
                f"time must be one of {', '.join(TIME_SOURCES)}, and only column has the input "
                f"{TIME_INPUT}; got {entry['time']!r}"
            )
    if factor := entry["factor"]:
        levels = list(map(deserialize_label, factor["levels"]))
        contrasts = factor["contrasts"]
        contrasts = contrasts and (
            deserialize_array(contrasts[0], "factor.contrasts", len(levels), len(contrasts[1])),
            contrasts[1],
        )
        variable.factor = Factor(
            levels, deserialize_array(factor["shares"], "factor.shares", len(levels)), contrasts
        )
        variable.is_factor = True
    return variable


def _deserialize_state(entry: dict[str, Any]) -> dict[str, Any]:
    """Restore the state of a transform, including the integer keys (degrees) of `poly`."""
    state = {
        name: {int(key): item for key, item in value.items()} if isinstance(value, dict) else value
        for name, value in entry.items()
    }
    if isinstance(state.get("constraints"), list):
        state["constraints"] = np.array(state["constraints"], np.float64)
    return state
