"""Reading and writing the JSON file of one model or of a batch, as `docs/saving.md` specifies."""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import IO, Any

from partialf.atomic_write import write_atomically
from partialf.results.batch_predictor import BatchKeys, BatchPredictor
from partialf.results.model_schema import (
    convert_to_json,
    deserialize_array,
    deserialize_label,
    deserialize_predictor,
    get_min_format,
    serialize_predictor,
)
from partialf.results.predictor import Predictor

_MAX_FORMAT = 3
_BATCH_FORMAT = 3

type Destination = str | os.PathLike[str] | IO[str] | IO[bytes]
"""A path, or an open binary or text file."""


def save_predictor(predictor: Predictor, path: Destination) -> None:
    """Write `predictor` to `path`, in the lowest format that can represent it."""
    model = serialize_predictor(predictor)
    _write_document({"format": get_min_format(predictor, model), **model}, path)


def save_batch(batch: BatchPredictor, path: Destination) -> None:
    """Write all models of `batch` to `path`."""
    keys = batch._keys
    document = {
        "format": _BATCH_FORMAT,
        "responses": batch.responses,
        "has_response_axis": keys.has_response_axis,
        "groups": keys.groups,
        "by": keys.by,
        "n_obs": batch._observation_counts,
        "models": [predictor and serialize_predictor(predictor) for predictor in batch._predictors],
    }
    _write_document(document, path)


def _write_document(content: dict[str, Any], path: Any) -> None:
    """Write `content` with its checksum. A file at a path is replaced atomically."""
    document = convert_to_json(content)
    text = json.dumps({**document, "sha256": _compute_digest(document)}, allow_nan=False) + "\n"
    if isinstance(path, os.PathLike) or not hasattr(path, "write"):
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="ascii")
        return
    # The file wrappers of `tempfile` do not subclass `io.TextIOBase`, so `isinstance` cannot
    # distinguish text from binary mode.
    try:
        path.write(text)
    except TypeError:
        path.write(text.encode("ascii"))


def load(path: Destination) -> Any:
    """Load the models written by a `save` method, without executing arbitrary code.

    Parameters
    ----------
    path : str, path-like or file object
        The JSON file. A file object may be binary or text, and is read from its current position.

    Returns
    -------
    Predictor or BatchPredictor
        The model, or the models of a `SelectionBatch`.

    Examples
    --------
    >>> pf.ols({"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.1, 8.9]}, "y").save("model.json")
    >>> pf.load("model.json").predict({"x": 10}).round(1)
    array([20.7])
    """
    content: str | bytes
    if isinstance(path, str | os.PathLike):
        name, content = str(path), Path(path).read_bytes()
    elif hasattr(path, "read"):
        name, content = getattr(path, "name", f"The {type(path).__name__} in path"), path.read()
    else:
        raise TypeError(
            f"path must be a file path or a file object; got {type(path).__name__}. Wrap the "
            "contents of a file in io.BytesIO."
        )
    try:
        document = json.loads(content)
        version = document["format"]
        if version > _MAX_FORMAT:
            raise _UnsupportedFormatError(
                f"{name} has format {version}, but this release reads formats up to {_MAX_FORMAT}. "
                "Upgrade partialf."
            )
        if version not in range(1, _MAX_FORMAT + 1):
            # The handler below adds the file name and the fix to each of these messages.
            raise ValueError(f"format must be a positive integer; got {version!r}")
        if document.pop("sha256") != (digest := _compute_digest(document)):
            raise ValueError(
                f"its sha256 checksum does not match its contents, whose checksum is {digest}"
            )
        if "models" in document:
            return _deserialize_batch(document)
        return deserialize_predictor(document)
    except _UnsupportedFormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"{name} is corrupt or is not a saved model: {reason}. Save the model again."
        ) from error


class _UnsupportedFormatError(ValueError):
    """The file's format version is newer than `_MAX_FORMAT`."""


def _compute_digest(document: dict[str, Any]) -> str:
    return sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _deserialize_batch(document: dict[str, Any]) -> BatchPredictor:
    groups = document["groups"]
    keys = BatchKeys(
        list(map(deserialize_label, document["responses"])),
        None if groups is None else list(map(deserialize_label, groups)),
        bool(document["has_response_axis"]),
        deserialize_label(document["by"]),
    )
    models = document["models"]
    if len(models) != len(keys):
        raise ValueError(
            f"models must have {len(keys):,} entries, one per response and group; got "
            f"{len(models):,}"
        )
    predictors = [None if model is None else deserialize_predictor(model) for model in models]
    observation_counts = deserialize_array(document["n_obs"], "n_obs", len(keys))
    return BatchPredictor(keys, predictors, observation_counts)
