"""Sample data for the command-line tests."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.genotypes import draw_genotypes
from tests.oracle import make_sparse_regression

_X, _Y = make_sparse_regression(30, 5)
TABLE = pd.DataFrame(_X, columns=["größe", "b", "c", "d", "e"]).assign(
    g=["None", "é", "x y"] * 10, y=_Y
)
CSV_TEXT = TABLE.to_csv(index=False)

_rng = np.random.default_rng(3)
SURVEY = pd.DataFrame(_rng.standard_normal((61, 4)), columns=["a", "b", "c", "d e"])
SURVEY["g"] = _rng.choice(["01", "02", "x"], 61)
SURVEY["site"] = _rng.integers(0, 8, 61)
SURVEY["y"] = 9 + SURVEY.a + SURVEY.b + SURVEY.a * SURVEY.b + (SURVEY.g == "02") + _rng.random(61)
ALLELE_COUNTS = draw_genotypes(_rng, 61, 40, 0.0, 0.2)
TRAITS = SURVEY.assign(y=SURVEY.y + 3 * ALLELE_COUNTS[:, 7], IID=[f"{i:03}" for i in range(61)])


def write_file(content, name="data.csv"):
    """Write text or bytes to `name` in the working directory, and return `name`."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name
