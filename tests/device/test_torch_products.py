"""Compare the PyTorch filter with NumPy. This file also runs on Python 3.12."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.adversarial import COLUMN_KINDS, VECTOR_KINDS, draw_integer_columns, draw_vectors

MODULE_PATH = Path(__file__).parents[2] / "src/partialf/backends/torch_products.py"
specification = importlib.util.spec_from_file_location("torch_products", MODULE_PATH)
torch_products = importlib.util.module_from_spec(specification)
specification.loader.exec_module(torch_products)


def draw_problem(kinds, row_count, column_count=300, vector_count=37):
    """Return non-constant columns (columns, rows) and vectors (vectors, rows) of `kinds`."""
    rng = np.random.default_rng(row_count)
    X = draw_integer_columns(rng, kinds[0], row_count, column_count)
    V = draw_vectors(rng, kinds[1], X, vector_count)
    return X.T[(X[0] != X).any(axis=0)], V[np.ptp(V, axis=1) > 0]


def build_filter(device_name, X, V, free_bytes=None):
    """Return the exact correlations (columns, vectors), and a function that runs the filter."""
    device = torch_products.Device(device_name)
    device.free_bytes = free_bytes or device.free_bytes
    row_count, columns = X.shape[1], np.arange(len(X))
    centred_columns, V = (values - values.mean(axis=1, keepdims=True) for values in (X, V))
    scales, norms = 1 / np.linalg.norm(centred_columns, axis=1), np.linalg.norm(V, axis=1)
    stored = torch_products.StoredColumns(X, columns)
    device_columns = torch_products.DeviceColumns(device, stored, X[:, 0].astype(float), None)
    matrix = torch_products.DeviceMatrix(device, device_columns.read_columns, row_count)
    basis = np.full((1, row_count), row_count**-0.5)
    residuals = torch_products.DeviceResiduals.from_arrays(device, V, norms, basis)
    return (
        centred_columns @ V.T * scales[:, None] / norms,
        lambda threshold: residuals.filter_pairs(matrix, columns, scales, slice(None), threshold),
    )


TYPICAL_KINDS = "full_int8", "normal"
KINDS = [
    *((column_kind, "normal") for column_kind in COLUMN_KINDS),
    *(("genotypes", vector_kind) for vector_kind in VECTOR_KINDS[1:]),
    ("ties", "ties"),
    ("rare", "outlier"),
]


@pytest.mark.parametrize("row_count", [7, 8, 9, 840, 2**14, 2**14 + 1])
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_filter_pairs_on_adversarial_input_returns_every_hit_and_maximum(device, kinds, row_count):
    expected, filter_pairs = build_filter(device, *draw_problem(kinds, row_count))
    magnitudes = np.abs(expected)
    threshold = np.quantile(magnitudes, 0.99, method="lower")
    for minima, argument in ((threshold, threshold), (magnitudes.max(axis=0), None)):
        columns, vectors, correlations = filter_pairs(argument)
        is_retained = np.zeros(expected.shape, bool)
        is_retained[columns, vectors] = True
        assert is_retained[magnitudes >= minima].all()
        assert not is_retained[magnitudes < minima - 2e-7].any()
        assert_allclose(correlations, expected[columns, vectors], rtol=0, atol=1e-11)


@pytest.mark.parametrize("column_count", [2, 254, 256, 258, 512])
def test_filter_pairs_with_zero_threshold_returns_no_padding(device, column_count):
    expected, filter_pairs = build_filter(device, *draw_problem(TYPICAL_KINDS, 20, column_count))
    assert len(filter_pairs(0.0)[0]) == expected.size


def test_filter_pairs_on_million_rows_in_streamed_blocks_returns_maxima(device):
    expected, filter_pairs = build_filter(device, *draw_problem(TYPICAL_KINDS, 10**6, 6, 2), 2**20)
    columns, vectors, _ = filter_pairs(None)
    assert columns[vectors.argsort()].tolist() == np.abs(expected).argmax(axis=0).tolist()


@pytest.mark.parametrize("row_count", [9, 840, 2**14])
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_half_precision_product_of_unit_vectors_is_within_error_bound(device, kinds, row_count):
    X, V = draw_problem(kinds, row_count)
    A, B = (values / np.linalg.norm(values, axis=1, keepdims=True) for values in (X, V))
    opened_device = torch_products.Device(device)
    products = opened_device.multiply_filter_operands(
        opened_device.upload_array(A).half(), opened_device.upload_array(B).half()
    )
    error = np.abs(products.cpu().numpy() - A @ B.T).max()
    assert 0 < error <= torch_products.bound_half_precision_error(row_count)


@pytest.mark.parametrize("allows_reduction", [(True, True), (False, True), (False, False)])
def test_filter_pairs_with_user_precision_settings_restores_them(device, allows_reduction):
    settings = torch.backends.cuda.matmul
    expected, filter_pairs = build_filter(device, *draw_problem(TYPICAL_KINDS, 100))
    settings.allow_fp16_reduced_precision_reduction = allows_reduction
    settings.allow_fp16_accumulation = True
    try:
        with torch.autocast(device, torch.bfloat16):
            assert len(filter_pairs(0.2)[0]) == (np.abs(expected) >= 0.2 - 1e-7).sum()
        assert settings.allow_fp16_accumulation
        assert allows_reduction == (
            settings.allow_fp16_reduced_precision_reduction,
            settings.allow_fp16_reduced_precision_reduction_split_k,
        )
    finally:
        settings.allow_fp16_reduced_precision_reduction = True
        settings.allow_fp16_accumulation = False
