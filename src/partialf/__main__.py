"""The entry point of ``python -m partialf``."""

from partialf.cli import run_program

raise SystemExit(run_program())
