"""Write the results of a pytest-benchmark run to the two READMEs and docs/performance.md."""

import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path

import matplotlib.pyplot as plt
from threadpoolctl import threadpool_info

from benchmarks.markdown import PROJECT_ROOT, format_table, replace_sections
from partialf.backends.integer import get_instruction_set

README_BENCHMARKS = [
    "`screen` | 2,000 × 20,000",
    "`screen` of a .bed, 10 covariates | 50,000 × 10,000",
    "`forward`, 50 steps | 2,000 × 20,000",
    "`forward` on wheat, 30 steps | 599 × 1,279",
    "`select_many`, 1,000 responses, 10 steps | 600 × 1,300",
    "`best_subset`, every size | 1,000 × 40",
    "`ols` with its coefficient table | 1,000,000 × 50",
]
VERSION_COMMANDS = [
    ["plink2", "--version"],
    ["plink1.9", "--version"],
    ["gemma"],
    ["Rscript", "--version"],
]
REQUIRED_PACKAGES = ["numpy", "scipy", "numba", "pandas", "scikit-learn", "statsmodels"]
OPTIONAL_PACKAGES = ["fastcan", "abess", "pyfixest"]
SPEEDUP_HEADER = "benchmark | shape | ms | peer | speedup"
MAX_BASELINE_RATIO = 3


def format_number(value):
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def list_comparisons(records):
    """Return one dictionary per (benchmark, peer) pair, with its name, speedup and target."""
    return [
        {"name": record["name"], **comparison}
        for record in records
        for comparison in record["comparisons"]
    ]


def read_program_version(command):
    """Return the first line that `command` prints, without its copyright notice."""
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return output.stdout.partition("\n")[0].partition(" by ")[0]


def format_machine(machine_info):
    cpu = machine_info["cpu"]
    blas = threadpool_info()[0]
    packages = REQUIRED_PACKAGES + list(filter(find_spec, OPTIONAL_PACKAGES))
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    instruction_set = type(get_instruction_set()).__name__.upper()
    commands = [command for command in VERSION_COMMANDS if shutil.which(command[0])]
    return (
        f"{cpu['count']} cores of {cpu['brand_raw']}, with partialf's {instruction_set} "
        f"integer kernels; {blas['internal_api']} with its {blas.get('architecture')} kernels; "
        f"Python {machine_info['python_version']}, {versions}; "
        f"{'; '.join(map(read_program_version, commands))}."
    )


def format_speedup_rows(record):
    """Return one row per peer, or a single row without a speedup if no peer was timed."""
    prefix = [record["name"], format_number(1000 * record["seconds"])]
    rows = [
        [*prefix, comparison["peer"], f"**{format_number(comparison['speedup'])}**"]
        for comparison in record["comparisons"]
    ]
    return rows or [[*prefix, "", ""]]


def select_comparisons(records, is_internal):
    """Return `records` with only the partialf peers if `is_internal`, or else the other peers."""
    selected_records = []
    for record in records:
        comparisons = [
            comparison
            for comparison in record["comparisons"]
            if comparison["peer"].startswith("partialf") == is_internal
        ]
        if comparisons or not (record["comparisons"] or is_internal):
            selected_records.append(record | {"comparisons": comparisons})
    return selected_records


def format_peer_table(records):
    rows = []
    for record in records:
        costs = ["", ""]
        if "read_seconds" in record:
            read_ratio = record["seconds"] / record["read_seconds"]
            costs = [format_number(read_ratio), format_number(record["peak_bytes"] / 1e6)]
        rows += [row + costs for row in format_speedup_rows(record)]
    return format_table(f"{SPEEDUP_HEADER} | time / `y @ X` | peak MB", rows)


def format_headlines(records):
    """Tabulate README_BENCHMARKS and the benchmark with the lowest speedup, by fastest peer."""
    records_by_name = {
        record["name"]: record | {"comparisons": [min(comparisons, key=itemgetter("speedup"))]}
        for record in select_comparisons(records, False)
        if (comparisons := record["comparisons"])
    }
    weakest = min(list_comparisons(records_by_name.values()), key=itemgetter("speedup"))
    names = [name for name in [*README_BENCHMARKS, weakest["name"]] if name in records_by_name]
    rows = (format_speedup_rows(records_by_name[name])[0] for name in names)
    return format_table(SPEEDUP_HEADER, rows)


def format_missed_targets(records):
    comparisons = list_comparisons(records)
    rows = [
        [comparison["name"], comparison["peer"], f"{comparison['target']:g}"]
        for comparison in comparisons
        if comparison["speedup"] < comparison["target"]
    ]
    summary = (
        f"{len(comparisons) - len(rows)} of {len(comparisons)} targets are met. These are not:"
    )
    return f"{summary}\n\n{format_table('benchmark | shape | peer | target', rows)}"


def format_nearby_table(records):
    scales = " | ".join(f"{rows:g}, {columns:g}" for rows, columns in records[0]["scales"])
    rows = []
    for record in records:
        row = [record["name"].split(" | ")[0], record["peer"], f"{record['target']:g}"]
        for speedup in record["speedups"]:
            suffix = " (missed)" if speedup < record["target"] else ""
            row.append(format_number(speedup) + suffix)
        rows.append(row)
    return format_table(f"benchmark | peer | target | {scales}", rows)


def format_scaling_table(records):
    rows = []
    for record in records:
        (base_seconds, base_bytes), *scaled_results = record["results"]
        ratios = [
            f"{format_number(seconds / base_seconds)} / {format_number(peak_bytes / base_bytes)}"
            for seconds, peak_bytes in scaled_results
        ]
        rows.append([record["name"], *ratios])
    return format_table("benchmark | shape | 10 × rows | 10 × columns", rows)


def format_measurements(header, results):
    rows = ([name, *map(format_number, values)] for name, values in results.items())
    return format_table(f"benchmark | {header}", rows)


def format_sweep_summary(results):
    """Tabulate the slowest case of each variant that exceeds MAX_BASELINE_RATIO."""
    slow_results = [result for result in results if result["ratio"] > MAX_BASELINE_RATIO]
    rows_by_variant = {}
    for result in sorted(slow_results, key=lambda result: result["ratio"], reverse=True):
        variant = result["name"].split(": ")[-1]
        ratio = f"{format_number(result['ratio'])} × {result['baseline']}"
        row = [result["name"], format_number(1000 * result["seconds"]), ratio]
        rows_by_variant.setdefault(variant, row)
    summary = (
        f"Of {len(results)} cases, {len(slow_results)} take over {MAX_BASELINE_RATIO} times as "
        "long as their baseline. The slowest case of each variant:"
    )
    return f"{summary}\n\n{format_table('case | ms | time / baseline', rows_by_variant.values())}"


def save_speedup_chart(comparisons):
    """Plot the comparisons with a target of at least 1, except Fortran-order and 10-step runs."""
    bars = [
        (
            f"{comparison['name'].replace(' | ', ', ')} vs {comparison['peer']}",
            comparison["speedup"],
        )
        for comparison in comparisons
        if comparison["target"] >= 1 and not re.search("Fortran|10 steps", comparison["name"])
    ]
    bars.sort(key=lambda bar: bar[1])
    labels = [label.replace("`", "") for label, _ in bars]
    figure, ax = plt.subplots(figsize=(10, 0.2 * len(bars) + 1), layout="constrained")
    ax.barh(labels, [speedup - 1 for _, speedup in bars], left=1, color="#2b6cb0")
    ax.set(xscale="log", xlabel="speedup (peer time / partialf time)", ymargin=0.01)
    ax.tick_params(labelsize=8)
    figure.savefig(PROJECT_ROOT / "docs" / "speed.png", dpi=100)


def write_report(results_path):
    run = json.loads(Path(results_path).read_text(encoding="utf-8"))
    records = defaultdict(list)
    for benchmark in run["benchmarks"]:
        records[benchmark["extra_info"]["kind"]].append(benchmark["extra_info"])
    replace_sections(
        "docs/performance.md",
        {
            "machine": format_machine(run["machine_info"]),
            "peers": format_peer_table(select_comparisons(records["peers"], False)),
            "scaling": format_scaling_table(records["scaling"]),
            "parquet": format_measurements(
                "seconds | time / bare scan | target | peak GB", records["parquet"][0]["results"]
            ),
            "dask": format_measurements("seconds | passes over X", records["dask"][0]["results"]),
        },
    )
    replace_sections(
        "benchmarks/README.md",
        {
            "options": format_peer_table(select_comparisons(records["peers"], True)),
            "missed": format_missed_targets(records["peers"]),
            "nearby": format_nearby_table(records["nearby"]),
            "sweep": format_sweep_summary(records["sweep"][0]["results"]),
        },
    )
    replace_sections("README.md", {"headlines": format_headlines(records["peers"])})
    save_speedup_chart(list_comparisons(records["peers"]))


if __name__ == "__main__":
    write_report(sys.argv[1])
