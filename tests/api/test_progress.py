"""Tests of the `progress` callback and of the logger `partialf`."""

import logging
import re
import threading

import numpy as np
import pytest

import partialf as pf
from partialf.errors import ParameterError
from partialf.runtime.sizes import BlockSizes, use_block_sizes
from tests.oracle import make_sparse_regression

X, y = make_sparse_regression(120, 40)
SMALL_BLOCKS = BlockSizes(tile_elements=256, task_elements=256)
CALLS = {
    "screen": lambda **options: pf.screen(X, y, **options),
    "permutations": lambda **options: pf.screen(X, y, permutations=20, rng=0, **options),
    "stepwise": lambda **options: pf.stepwise(X, y, **options),
    "ols": lambda **options: pf.ols(X, y, **options),
    "resample": lambda **options: pf.resample(X, y, splits=4, rng=0, **options),
    "best_subset": lambda **options: pf.best_subset(X[:, :10], y, **options),
}


@pytest.mark.parametrize("sizes", [BlockSizes(), SMALL_BLOCKS], ids=["one_block", "many_blocks"])
@pytest.mark.parametrize("name", CALLS)
def test_progress_callback_in_successful_call_receives_nondecreasing_counts_up_to_total(
    name, sizes, capsys
):
    updates = []
    with use_block_sizes(sizes):
        CALLS[name](progress=lambda *counts: updates.append((*counts, threading.get_ident())))
    completed_counts, totals, thread_ids = np.array(updates).T
    assert (np.diff([completed_counts, totals]) >= 0).all()
    assert (completed_counts <= totals).all()
    assert completed_counts[-1] == totals[-1] > 0
    assert set(thread_ids) == {threading.get_ident()}
    assert capsys.readouterr().err == ""


def test_progress_callback_that_raises_cancels_call_and_is_not_called_again():
    updates = []

    def cancel_call(completed, total):
        updates.append((completed, total))
        raise TimeoutError("cancelled")

    with use_block_sizes(SMALL_BLOCKS), pytest.raises(TimeoutError, match="cancelled"):
        pf.screen(X, y, progress=cancel_call, threads=1)
    ((completed_count, total),) = updates
    assert completed_count < total


def test_screen_with_string_progress_raises_parameter_error():
    with pytest.raises(ParameterError, match=r"progress must be .* got 'bar'"):
        pf.screen(X, y, progress="bar")


def test_logger_at_debug_level_records_backend_pass_and_durations(caplog):
    with caplog.at_level(logging.DEBUG, "partialf"):
        pf.screen(X, y)
    assert {(record.name, record.levelname) for record in caplog.records} == {("partialf", "DEBUG")}
    assert re.search(r"pass DenseBackend\.compute_moments.*: \d\.\d+ s", caplog.text)
    assert re.fullmatch(r"screen finished: \d+\.\d+ s", caplog.messages[-1])


def test_logger_at_info_level_records_nothing(caplog):
    with caplog.at_level(logging.INFO, "partialf"):
        pf.stepwise(X, y)
    assert not caplog.records
