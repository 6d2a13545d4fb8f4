"""Protection of existing files from failed runs and from conflicting output paths."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.samples import write_file

pytestmark = pytest.mark.usefixtures("sample_files")


def read_directory():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_screen_with_output_and_plot_writes_both_files(run_cli):
    write_file("stale content", "output.csv")
    flags = "--response y --factor g --output output.csv --plot plot.png"
    assert run_cli(f"screen survey.csv {flags}").text == ""
    assert len(pd.read_csv("output.csv")) == 6
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--output output.csv --save model.json --plot plot.png --table cv", "--criterion cv"),
        ("--output output.csv --save nonexistent/model.json", "nonexistent"),
        ("--output output.csv --plot plot.word", "--plot"),
        ("--output survey.csv", "--output survey.csv would overwrite"),
        ("--output output.csv --save output.csv", "--save output.csv would overwrite"),
        ("--output new.csv --save ./new.csv", "--save ./new.csv would overwrite"),
        ("--output output.xlsx", "--output must be a text file"),
    ],
)
def test_forward_with_error_changes_no_file(run_cli, flags, expected):
    write_file("original content", "output.csv")
    original_files = read_directory()
    assert expected in run_cli(f"forward survey.csv --response y --factor g {flags}").error
    assert read_directory() == original_files


@pytest.mark.parametrize("bfile", ["cohort", "cohort.bed", "cohort.fam"])
@pytest.mark.parametrize("output", ["cohort.bed", "cohort.bim", "cohort.fam"])
def test_screen_with_plink_file_as_output_changes_no_file(run_cli, bfile, output):
    original_files = read_directory()
    result = run_cli(f"screen traits.tsv --bfile {bfile} --response y --output {output}")
    assert f"--output {output} would overwrite" in result.error
    assert read_directory() == original_files


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_ols_with_link_to_input_as_output_reports_conflict(run_cli, create_link):
    create_link("survey.csv", "link.csv")
    assert "would overwrite" in run_cli("ols survey.csv --formula y~a --output link.csv").error
    assert "would overwrite" in run_cli("ols link.csv --formula y~a --output survey.csv").error


def test_ols_with_redirected_input_as_output_reports_conflict(run_cli, monkeypatch):
    with open("survey.csv") as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        assert "would overwrite" in run_cli("ols - --formula y~a --output survey.csv").error


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals and named pipes")
def test_ols_with_sigterm_deletes_temporary_files():
    os.mkfifo("pipe.csv")
    original_paths = set(Path().iterdir())
    arguments = ["ols", "pipe.csv", "--response=y", "--output=output.csv", "--save=model.json"]
    # Opening the pipe blocks until the command reads it, after it has created its temporary files.
    with (
        subprocess.Popen([sys.executable, "-m", "partialf", *arguments]) as process,
        open("pipe.csv", "w"),
    ):
        temporary_paths = set(Path().iterdir()) - original_paths
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=60) == 128 + signal.SIGTERM
    assert len(temporary_paths) == 2
    assert set(Path().iterdir()) == original_paths
