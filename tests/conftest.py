import json
import os
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
# Tests and their subprocesses run compiled kernels, regardless of the state of the cache.
os.environ["PARTIALF_INTERPRET"] = "0"

_SHARED_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_SHARED_SETTINGS)
settings.register_profile(
    "long",
    max_examples=int(os.environ.get("PARTIALF_EXAMPLES", "3000")),
    derandomize=False,
    print_blob=True,
    **_SHARED_SETTINGS,
)
settings.load_profile("quick")


class Reference:
    """Loader for the public data sets and R results in the PARTIALF_REFERENCE directory."""

    def __init__(self, directory):
        self.data = directory / "data"
        self.r = json.loads((directory / "reference" / "r.json").read_text())

    def read_table(self, file_name):
        return pd.read_csv(self.data / file_name, keep_default_na=False, na_values=["NA"])

    def load_case(self, case_type, index):
        case = self.r[case_type][index]
        return case, self.read_table(case["file"]).drop(columns=case["exclude"]).dropna()


@pytest.fixture(scope="session")
def reference():
    directory = os.environ.get("PARTIALF_REFERENCE")
    if not directory:
        pytest.skip(
            "PARTIALF_REFERENCE must be set to the reference data directory; it is unset or empty"
        )
    return Reference(Path(directory))


@pytest.fixture
def six_row_table():
    """Return a 6-row table whose F statistics are simple rational numbers."""
    return pd.DataFrame(
        {
            "y": [2.0, 1, 4, 3, 7, 7],
            "x": [1.0, 2, 3, 4, 5, 6],
            "g": [0.0, 0, 0, 1, 1, 1],
            "z": [1.0, 0, 0, 1, 1, 0],
            "h": list("ppqrrs"),
        }
    )
