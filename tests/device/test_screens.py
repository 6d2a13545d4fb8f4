"""Compare screens with `device` to the same calls on the host."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import partialf as pf
from partialf.backends import torch_products
from tests.genotypes import draw_genotypes, write_plink_files
from tests.oracle import apply_small_blocks

ROW_COUNT = 150
RNG = np.random.default_rng(0)
X = draw_genotypes(RNG, ROW_COUNT, 300, min_frequency=0.02)
X[:, 11], X[:, 12] = X[:, 10], 2
COVARIATE, WEIGHTS = RNG.standard_normal(ROW_COUNT), RNG.integers(0, 4, ROW_COUNT)
LEVELS = np.arange(ROW_COUNT) // 6
Y = X[:, :60] * 0.7 + X[:, [3]] * X[:, [5]] + RNG.lognormal(size=(ROW_COUNT, 60))
Y[:, 1] = X[:, 20]
WINDOWS = np.arange(60)[:, None] + [0, 40]


def make_read_only(array):
    array.flags.writeable = False
    return array


SOURCES = frozendict(
    float64=lambda X, _: X,
    int8=lambda X, _: make_read_only(X.astype(np.int8)),
    uint16_fortran=lambda X, _: np.asfortranarray(X, np.uint16),
    reversed_strides=lambda X, _: X[::-1].astype(np.float32)[::-1],
    boolean=lambda X, _: X > 0,
    pandas=lambda X, _: pd.DataFrame(X).astype({7: "category", 8: np.int8}),
    scattered=lambda X, directory: pf.read_bed(
        write_plink_files(directory / "x", X.repeat(3, axis=1))
    )[:, ::3],
    sparse=lambda X, _: sparse.csc_array(X),
    dask=lambda X, _: da.from_array(X, (80, 150)),
    packed=lambda X, directory: pf.read_bed(write_plink_files(directory / "x", X)),
)
OPTIONS = frozendict(
    covariates={"covariates": COVARIATE},
    weights={"weights": WEIGHTS},
    frequencies={"frequencies": WEIGHTS},
    no_intercept={"intercept": False},
    absorb={"absorb": LEVELS},
    time={"time": RNG.permutation(ROW_COUNT)},
    correlation={"correlation": pf.RandomIntercept(LEVELS)},
)


def screen_with_permutations(X, Y, **options):
    result = pf.screen(X, Y[:, 2], permutations=49, rng=0, **options)
    return {"f": result.f, "fwer_pvalue": result.fwer_pvalue}


def screen_many_responses(X, Y, **options):
    result = pf.screen(X, Y, **options)
    return {"f": result.f, "calibrated_pvalue": result.calibrated_pvalue}


SCREENS = frozendict(
    hits=lambda X, Y, **options: pf.screen_hits(X, Y, 0.002, **options),
    trans=lambda X, Y, **options: pf.screen_hits(X, Y, 0.002, exclude_windows=WINDOWS, **options),
    windows=lambda X, Y, **options: pf.screen_windows(X, Y[:, :4], WINDOWS[:4], 49, 0, **options),
    pairs=lambda X, Y, **options: pf.screen_pairs(X, Y[:, 2], 0.002, **options),
    permutations=screen_with_permutations,
    responses=screen_many_responses,
)


@pytest.fixture
def uploads(monkeypatch):
    """Return the list to which every array is appended when it is copied to a device."""
    arrays, upload = [], torch_products.Device.upload_array

    def record_upload(self, array):
        arrays.append(array)
        return upload(self, array)

    monkeypatch.setattr(torch_products.Device, "upload_array", record_upload)
    return arrays


def assert_device_equals_host(run_screen, X, Y, device, **options):
    expected, actual = run_screen(X, Y, **options), run_screen(X, Y, device=device, **options)
    for name in expected.keys() if isinstance(expected, dict) else expected.columns:
        values = np.asarray(expected[name])
        assert len(values)
        if values.dtype.kind == "f":
            assert_allclose(actual[name], values, rtol=1e-9, atol=1e-12, err_msg=name)
        else:
            assert_array_equal(actual[name], values, name)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", SCREENS)
def test_screen_with_device_on_each_source_equals_host(device, uploads, name, source, tmp_path):
    converted = SOURCES[source](X, tmp_path)
    assert_device_equals_host(SCREENS[name], converted, Y, device, covariates=COVARIATE)
    assert uploads


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["hits", "windows", "permutations"])
def test_screen_with_device_and_each_option_equals_host(device, name, option):
    with apply_small_blocks(option == "absorb"):
        assert_device_equals_host(SCREENS[name], X[:, :60], Y[:, :5], device, **OPTIONS[option])


@pytest.mark.parametrize("source", ["float64", "packed"])
@pytest.mark.parametrize("has_missing_responses", [False, True])
def test_screen_hits_with_device_and_missing_values_equals_host(
    device, uploads, source, has_missing_responses, tmp_path
):
    rng = np.random.default_rng(1)
    incomplete_X = SOURCES[source](np.where(rng.random(X.shape) < 0.02, np.nan, X), tmp_path)
    incomplete_Y = np.where(rng.random(Y.shape) < 0.02 * has_missing_responses, np.nan, Y)
    assert_device_equals_host(SCREENS["hits"], incomplete_X, incomplete_Y, device, missing="mean")
    assert uploads


def test_screen_hits_with_low_device_memory_uploads_stored_type_in_blocks(
    device, uploads, monkeypatch
):
    initialize = torch_products.Device.__init__

    def initialize_with_low_memory(self, name):
        initialize(self, name)
        self.free_bytes, self.tile_elements = 10_000, 30_000

    monkeypatch.setattr(torch_products.Device, "__init__", initialize_with_low_memory)
    assert_device_equals_host(SCREENS["hits"], X.astype(np.int8), Y, device)
    assert 1 < max(len(array) for array in uploads if array.dtype == np.int8) <= 50


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta", True])
def test_screen_hits_with_unavailable_device_raises_value_error(name):
    with pytest.raises(ValueError, match="device must be an available PyTorch device"):
        pf.screen_hits(X, Y, device=name)


def test_screen_hits_with_device_and_nan_in_x_raises_value_error(device):
    with pytest.raises(ValueError, match="missing"):
        pf.screen_hits(np.where(X == 2, np.nan, X), Y, device=device)


def test_screen_hits_without_device_does_not_import_torch():
    script = (
        "import sys, numpy, partialf; X = numpy.random.default_rng(0).random((9, 4));"
        "partialf.screen_hits(X, X[::-1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
