import io
import json
import shlex
from typing import NamedTuple

import pandas as pd
import pytest

from partialf.cli import main
from partialf.cli.arguments import parse_arguments
from partialf.cli.calls import build_call_arguments
from tests.cli.samples import ALLELE_COUNTS, SURVEY, TRAITS
from tests.genotypes import write_plink_files


class CommandResult(NamedTuple):
    """The outcome of a command. Each property also asserts the exit status that it implies."""

    exit_status: int
    stdout: str
    stderr: str

    @property
    def text(self):
        assert self.exit_status == 0, self.stderr
        assert all(line.startswith("partialf: note: ") for line in self.stderr.splitlines())
        return self.stdout

    @property
    def document(self):
        return json.loads(self.text)

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.text), dtype={"id": str, "IID": str})

    @property
    def error(self):
        assert (self.exit_status, self.stdout) == (1, "")
        (message,) = (x for x in self.stderr.splitlines() if not x.startswith("partialf: note: "))
        return message


@pytest.fixture
def reference_directory(reference, request):
    """Return the absolute path of the public data sets, whose configured path may be relative."""
    return request.config.invocation_params.dir / reference.data


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    def run_command(command, *arguments):
        exit_status = main([*shlex.split(command), *arguments])
        return CommandResult(exit_status, *capsys.readouterr())

    return run_command


@pytest.fixture
def read_file():
    def read_table(path, flags=""):
        """Return the table that `partialf screen path --response y` passes to the library."""
        arguments = ["screen", path, "--response", "y", *shlex.split(flags)]
        return build_call_arguments(parse_arguments(arguments), None).X

    return read_table


@pytest.fixture
def sample_files(use_temporary_directory):
    """Write survey.csv, traits.tsv with shuffled rows, and the PLINK files of prefix cohort."""
    SURVEY.to_csv("survey.csv", index=False)
    TRAITS.sample(frac=1, random_state=0).to_csv("traits.tsv", sep="\t", index=False)
    write_plink_files("cohort", ALLELE_COUNTS, TRAITS.IID.tolist())
