"""`nox` runs the required checks. `nox -l` lists all sessions."""

from pathlib import Path

import nox
from nox.command import CommandFailed

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

# These peers have compiled extensions, which may not build for the current interpreter.
OPTIONAL_PEERS = ["abess>=0.4.11", "fastcan>=0.6.0", "pyfixest>=0.70.1"]


@nox.session(name="lint")
def run_linters(session):
    """Check code style, formatting and the import layer contracts."""
    session.install("ruff~=0.17.9", "import-linter~=2.18")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", env={"PYTHONPATH": "src"})


@nox.session(name="types")
def check_types(session):
    """Type-check the source with mypy."""
    session.install("-e", ".", "mypy~=2.5.0", "types-tabulate", "types-tqdm")
    session.run("mypy")


def run_pytest(session, *arguments, **environment):
    session.install("-e", ".[test]")
    session.run("pytest", *arguments, *session.posargs, env=environment)


@nox.session(name="tests")
def run_test_suite(session):
    """Run the tests and the examples in the docs."""
    run_pytest(session)


@nox.session(name="device")
def run_device_tests(session):
    """Test the PyTorch back end on the CPU device, and on a GPU if there is one."""
    # The extra `test` requires a newer mpmath than PyTorch allows.
    session.install("-e", ".[dask,plot,torch]", "hypothesis", "pytest")
    session.run("pytest", "tests/device", *session.posargs)


@nox.session(name="fuzz")
def run_property_tests(session):
    """Run every property test on thousands of random examples."""
    run_pytest(session, "-m", "hypothesis", "--hypothesis-profile=long")


@nox.session(name="bounds")
def check_array_bounds(session):
    """Run the tests with Numba's bounds checks, using a separate compilation cache."""
    cache_directory = str(Path(session.create_tmp()).resolve())
    run_pytest(session, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=cache_directory)


@nox.session(name="coverage")
def measure_coverage(session):
    """Measure coverage with the JIT disabled, so that kernel lines are traced."""
    session.install("pytest-cov")
    coverage_flags = ["--cov=partialf", "--cov-report=term-missing:skip-covered"]
    run_pytest(session, "-m", "not large", *coverage_flags, NUMBA_DISABLE_JIT="1")


@nox.session(name="docs")
def build_docs(session):
    """Build the manual into build/site."""
    session.install("mkdocs~=1.6", "mkdocstrings[python]~=1.0.8", "ruff")
    session.run("mkdocs", "build", "--strict", "--config-file=.mkdocs.yml")


@nox.session(name="rates")
def simulate_error_rates(session):
    """Simulate error rates and power, and write the tables in docs/accuracy.md."""
    session.install("-e", ".")
    environment = {"OMP_NUM_THREADS": "1"}
    session.run("python", "-m", "benchmarks.rates", *session.posargs, env=environment)


@nox.session(name="predictions")
def measure_predictions(session):
    """Measure out-of-sample R² on public data sets, and write the table in docs/resampling.md."""
    session.install("-e", ".[sklearn]")
    session.run("python", "-m", "benchmarks.predictions")


@nox.session(name="bench")
def run_benchmarks(session):
    """Time partialf and its peers, and write the tables in docs/performance.md."""
    for requirement in OPTIONAL_PEERS:
        try:
            session.install(requirement)
        except CommandFailed:
            session.warn(f"Skipping peer {requirement}: installation failed.")
    # Install partialf last, so that its version constraints override those of the peers.
    session.install("-e", ".[bench]")
    results_path = str(Path(session.create_tmp(), "results.json"))
    session.run("pytest", "benchmarks", f"--benchmark-json={results_path}", *session.posargs)
    if not session.posargs:
        session.run("python", "-m", "benchmarks.report", results_path)
