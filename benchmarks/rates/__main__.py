"""Simulate error rates and power, and write the tables in docs/accuracy.md."""

import argparse
import re
from concurrent.futures import ProcessPoolExecutor

from benchmarks.markdown import format_table, replace_sections
from benchmarks.rates import (
    classes,
    coefficients,
    dependent_rows,
    distributions,
    overhead,
    unequal_variances,
)

MODULES = distributions, unequal_variances, dependent_rows, coefficients, classes, overhead
TABLES = frozendict(item for module in MODULES for item in module.define_tables().items())


def parse_arguments():
    parser = argparse.ArgumentParser(prog="nox -s rates --", description=__doc__)
    parser.add_argument(
        "tables", nargs="*", choices=TABLES, help="the tables to simulate (default: all)"
    )
    parser.add_argument(
        "--match", metavar="REGEX", help="print only the rows with a matching name; write no file"
    )
    parser.add_argument(
        "--runs", type=int, metavar="N", help="use N runs for each rate; write no file"
    )
    return parser.parse_args()


def run_simulations(table_names, pattern, run_count):
    """Print each table, and return {name: Markdown}. `run_count` of None is the table's default."""
    sections = {}
    with ProcessPoolExecutor() as pool:
        for name in table_names:
            table = TABLES[name]
            futures = [
                pool.submit(function, *arguments, run_count or table.run_count)
                for function, *arguments in table.tasks
                if re.search(pattern, f"{function.__name__} {arguments}")
            ]
            if futures:
                sections[name] = format_table(table.header, [future.result() for future in futures])
                print(f"{name}\n\n{sections[name]}\n", flush=True)
    return sections


if __name__ == "__main__":
    options = parse_arguments()
    results = run_simulations(options.tables or TABLES, options.match or "", options.runs)
    if options.match is None and options.runs is None:
        replace_sections("docs/accuracy.md", results)
