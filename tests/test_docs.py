"""Run the examples in the README, manual and docstrings, and compare their output."""

import doctest
import re
import shlex
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import partialf as pf
from partialf.cli import main
from tests.cohorts import draw_dosages, write_pgen_files
from tests.genotypes import draw_genotypes, write_plink_files

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def get_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.S)


@pytest.fixture(autouse=True)
def create_cohort_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_plink_files("cohort", draw_genotypes(np.random.default_rng(0), 1000, 2000, missing=0.01))
    write_pgen_files("imputed", draw_dosages(np.random.default_rng(0), 100, 50))


def run_examples(text, name):
    namespace = {"np": np, "pd": pd, "pf": pf}
    test = doctest.DocTestParser().get_doctest(text, namespace, name, name, 0)
    failure_count, example_count = doctest.DocTestRunner(optionflags=DOCTEST_FLAGS).run(test)
    plt.close("all")
    assert example_count
    assert not failure_count


@pytest.mark.parametrize(
    "page", [page for page in PAGES if get_code_blocks(page, "pycon")], ids=lambda page: page.name
)
@pytest.mark.large
def test_examples_on_each_docs_page_print_documented_output(page):
    text = "\n".join(block.strip() for block in get_code_blocks(page, "pycon"))
    run_examples(text.replace("\n\n", "\n<BLANKLINE>\n"), page.name)


@pytest.mark.parametrize("name", [name for name in pf.__all__ if name.islower() or name == "Table"])
@pytest.mark.large
def test_doctest_on_docstring_examples_prints_documented_output(name):
    run_examples(getattr(pf, name).__doc__, name)


def test_cli_with_documented_commands_prints_documented_output(capsys):
    page = ROOT / "docs" / "cli.md"
    Path("plots.csv").write_text(get_code_blocks(page, "csv")[0])
    for example in get_code_blocks(page, "console")[0].split("$ partialf ")[1:]:
        command, expected_output = example.split("\n", 1)
        assert main(shlex.split(command)) == 0
        assert doctest.OutputChecker().check_output(
            expected_output, capsys.readouterr().out, DOCTEST_FLAGS
        )


def test_reference_page_with_current_exports_lists_every_public_name():
    documented_names = re.findall(r"::: \S+\.(\w+)", (ROOT / "docs" / "reference.md").read_text())
    assert sorted(documented_names) == sorted(
        pf.__all__ + import_module("partialf.sklearn").__all__
    )
