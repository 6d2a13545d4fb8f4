"""Peer implementations, and adapters for peers that run in a subprocess."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import stats

from benchmarks.timing import measure_median_seconds


def is_importable(module_name):
    try:
        importlib.import_module(module_name)
    except Exception:  # An incompatible extension module can raise any exception type.
        return False
    return True


class Peer:
    """An implementation to compare with. `required_module` names an optional dependency."""

    def __init__(self, name, call, required_module=None):
        self.name = name
        self.call = call
        self.required_module = required_module

    def is_available(self):
        return self.required_module is None or is_importable(self.required_module)

    def measure_seconds(self):
        return measure_median_seconds(self.call)


class RPeer(Peer):
    """An R expression timed by `system.time`, which excludes startup and data transfer.

    Each of `arrays` becomes an R matrix. X and y also form the data frame `frame`.
    The R code in `setup` runs before the timer starts.
    """

    def __init__(self, name, expression, library="leaps", setup="", **arrays):
        self.name = name
        self.expression = expression
        self.library = library
        self.setup = setup
        self.arrays = arrays

    @cached_property
    def executable(self):
        """The first Rscript on PATH that can load `library`, or None."""
        for directory in os.get_exec_path():
            if executable := shutil.which("Rscript", path=directory):
                command = [executable, "-e", f"library({self.library})"]
                if subprocess.run(command, capture_output=True).returncode == 0:
                    return executable
        return None

    def is_available(self):
        return self.executable is not None

    def measure_seconds(self):
        with tempfile.TemporaryDirectory() as directory:
            lines = [f"library({self.library})"]
            for name, values in self.arrays.items():
                np.asarray(values, float).T.tofile(Path(directory, name))
                vector = f'readBin("{name}", "double", {np.size(values)})'
                lines.append(f"{name} <- matrix({vector}, {len(values)})")
            if "y" in self.arrays:
                lines.append(
                    'colnames(X) <- paste0("x", 1:ncol(X)); y <- c(y); frame <- data.frame(y, X)'
                )
            lines += [self.setup, f'cat("", system.time({self.expression})[["elapsed"]])']
            command = [self.executable, "-e", "\n".join(lines)]
            process = subprocess.run(command, capture_output=True, check=True, cwd=directory)
        return float(process.stdout.split()[-1])


class CommandPeer(Peer):
    """A command timed from start to exit, in the TemporaryDirectory that holds its input."""

    def __init__(self, name, command, directory):
        self.name = name
        self.command = command.split()
        self.directory = directory

    def is_available(self):
        return shutil.which(self.command[0]) is not None

    def measure_seconds(self):
        start = time.perf_counter()
        subprocess.run(self.command, capture_output=True, check=True, cwd=self.directory.name)
        return time.perf_counter() - start


def run_python(*arguments, empty_cache=False):
    """Run the interpreter in a subprocess. `empty_cache` forces Numba to compile."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = dict(os.environ)
        if empty_cache:
            environment["NUMBA_CACHE_DIR"] = cache_directory
        command = [sys.executable, *arguments]
        subprocess.run(command, env=environment, check=True, capture_output=True)


def screen_with_numpy(X, y, Z):
    """Return the partial F-test p-value of each column of X, adjusted for the covariates Z."""
    Q = np.linalg.qr(np.c_[np.ones(len(y)), Z])[0]
    residual = y - Q @ (Q.T @ y)
    products = np.c_[Q, residual].T @ X
    residual_squared_norms = np.einsum("ij,ij->j", X, X) - (products[:-1] ** 2).sum(axis=0)
    rss_reduction = products[-1] ** 2 / residual_squared_norms
    df_resid = len(y) - Q.shape[1] - 1
    f_statistic = rss_reduction / (residual @ residual - rss_reduction) * df_resid
    return stats.f.sf(f_statistic, 1, df_resid)


def select_with_statsmodels(table, response):
    """Run stepwise selection at partialf's default thresholds, with one refit per candidate."""
    y = table[response].to_numpy(float)
    intercept = np.ones((len(table), 1))
    term_columns = {
        name: pd.get_dummies(table[[name]], drop_first=True).to_numpy(float)
        for name in table.columns.drop(response)
    }

    def fit_terms(terms):
        return sm.OLS(y, np.hstack([intercept, *(term_columns[term] for term in terms)])).fit()

    def compute_sort_key(full_fit, reduced_fit):
        """Return (log p, -F), which is smallest for the most significant term."""
        f_statistic, _, df_num = full_fit.compare_f_test(reduced_fit)
        log_pvalue = stats.f.logsf(f_statistic, df_num, full_fit.df_resid) if df_num else 0
        return log_pvalue, -f_statistic

    selected_terms = []
    while True:
        fit = fit_terms(selected_terms)
        if selected_terms:
            (log_pvalue, _), term = max(
                (compute_sort_key(fit, fit_terms([t for t in selected_terms if t != term])), term)
                for term in selected_terms
            )
            if log_pvalue > np.log(0.10 / len(term_columns)):
                selected_terms.remove(term)
                continue
        (log_pvalue, _), term = min(
            (compute_sort_key(fit_terms([*selected_terms, term]), fit), term)
            for term in term_columns
            if term not in selected_terms
        )
        if log_pvalue > np.log(0.05 / len(term_columns)):
            return selected_terms
        selected_terms.append(term)
