"""Synthetic data generators and loaders for the public data sets."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

SEED = int(os.environ.get("PARTIALF_BENCH_SEED", "0"))
RESPONSE_PATTERNS = frozendict(
    ames="^SalePrice", gasoline="^octane", hitters="^Salary", riboflavin="^y$", wheat="^yield_"
)


class MissingReferenceDataError(Exception):
    """A public data set was requested while PARTIALF_REFERENCE is unset."""


def generate_correlated_data(row_count, column_count, signal_count=10):
    """Return (X, y). Columns are standard normal, and adjacent columns have correlation 0.5."""
    rng = np.random.default_rng(SEED)
    X = rng.standard_normal((column_count, row_count))
    for index in range(1, column_count):
        X[index] = 0.5 * X[index - 1] + np.sqrt(0.75) * X[index]
    X = np.ascontiguousarray(X.T)
    return X, generate_response(X, signal_count)


def generate_response(X, signal_count):
    """Return a linear function of `signal_count` random columns plus standard normal noise."""
    rng = np.random.default_rng(SEED + 1)
    signal_indices = rng.choice(X.shape[1], signal_count, replace=False)
    coefficients = rng.uniform(0.5, 1.5, signal_count) * rng.choice([-1, 1], signal_count)
    return X[:, signal_indices] @ coefficients + rng.standard_normal(X.shape[0])


def generate_duplicate_blocks(row_count, column_count, signal_count):
    """Return (X, y). Each block of 10 columns is one vector plus noise of scale 0 to 0.1."""
    rng = np.random.default_rng(SEED)
    noise_scales = rng.choice([0, 0, 1e-1, 1e-2, 1e-3, 1e-5], column_count)
    block_indices = np.arange(column_count) // 10
    X = rng.standard_normal((row_count, block_indices[-1] + 1)).take(block_indices, axis=1)
    X += noise_scales * rng.standard_normal((row_count, column_count))
    return X, generate_response(X, signal_count)


def generate_weak_signal(row_count, column_count):
    """Return (X, y) with blocks of 10 near-duplicate columns and 100 effects with R² near 0.2."""
    rng = np.random.default_rng(SEED)
    X = rng.standard_normal((row_count, column_count // 10)).repeat(10, axis=1)
    X += 0.2 * rng.standard_normal((row_count, column_count))
    signal = X[:, rng.choice(column_count, 100)] @ rng.normal(0, 0.05, 100)
    return X, signal + rng.standard_normal(row_count)


def generate_null_data(row_count, column_count):
    """Return independent standard normal (X, y)."""
    rng = np.random.default_rng(SEED)
    return rng.standard_normal((row_count, column_count)), rng.standard_normal(row_count)


def generate_factor_table(row_count):
    """Return a table with numeric columns x, z and y, and factors g and h."""
    rng = np.random.default_rng(SEED)
    table = pd.DataFrame(rng.standard_normal((row_count, 3)), columns=["x", "z", "y"])
    return table.assign(
        g=rng.choice(list("abcde"), row_count), h=rng.choice(["u", "v", "w"], row_count)
    )


def read_reference_table(name):
    directory = os.environ.get("PARTIALF_REFERENCE")
    if not directory:
        raise MissingReferenceDataError(
            f"PARTIALF_REFERENCE is unset. Set it to the directory that contains data/{name}.csv."
        )
    path = Path(directory, "data", f"{name}.csv")
    return pd.read_csv(path, keep_default_na=False, na_values=["NA"])


def load_ames_table():
    """Return the Ames housing data without identifiers or columns that have missing values."""
    return read_reference_table("ames").drop(columns=["Order", "PID"]).dropna(axis=1)


def load_dataset(name):
    """Return (X, y) of a public data set. "wheat 1" to "wheat 4" select one of four responses."""
    name, _, response_number = name.lower().partition(" ")
    table = load_ames_table() if name == "ames" else read_reference_table(name)
    responses = table.filter(regex=RESPONSE_PATTERNS[name])
    y = responses.iloc[:, int(response_number or 1) - 1].dropna()
    return table.drop(columns=[*responses, "Player"], errors="ignore").loc[y.index], y
