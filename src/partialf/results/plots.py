"""Matplotlib plots of results. Each plot function takes arrays and returns the axes."""

from typing import Any

import numpy as np
from scipy import special

from partialf.arrays import Floats, Ints
from partialf.errors import Option, ParameterError
from partialf.extras import import_optional
from partialf.results.table import Table

_BLUE, _LIGHT_BLUE, _ORANGE, _GREY = "#2b6cb0", "#7fb3e0", "#c05621", "#718096"
_MEASURE_LABELS = {
    "r2": "R²",
    "adj_r2": "adjusted R²",
    "aicc": "AICc",
    "cp": "Mallows' Cp",
    "cv": "held-out mean squared error",
}
# Resolution of the downsampling grid. Points in the same grid cell are visually indistinguishable.
_GRID_RESOLUTION = 400
_MAX_TICK_LABELS = 40


def _prepare_axes(ax: Any, x_label: str, y_label: str) -> Any:
    """Set the axis labels of `ax` and return it. If `ax` is None, create a figure first."""
    if ax is None:
        ax = import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def check_kind(kind: str, kinds: tuple[str, ...]) -> None:
    """Raise ParameterError unless `kind` is one of `kinds`."""
    if kind not in kinds:
        choices = " or ".join(f'"{choice}"' for choice in kinds)
        raise ParameterError(t"{Option('kind')} must be {choices}; got {kind!r}.")


def _draw_points(ax: Any, x: Floats, y: Floats, colour: str = _BLUE, total_count: int = 0) -> None:
    """Draw a scatter plot, downsampled to one point per grid cell if there are many points.

    `total_count` is the number of points in all series, which determines the marker size.
    """
    is_downsampled = len(x) > 25 * _GRID_RESOLUTION
    if is_downsampled:
        x_bins, y_bins = (
            ((values - values.min()) / (np.ptp(values) or 1) * (_GRID_RESOLUTION - 1)).astype(int)
            for values in (x, y)
        )
        grid = np.full((_GRID_RESOLUTION, _GRID_RESOLUTION), -1)
        grid[x_bins, y_bins] = np.arange(len(x))
        x, y = x[grid[grid >= 0]], y[grid[grid >= 0]]
    size = 3 if max(len(x), total_count) > 1000 else 5
    ax.plot(
        x,
        y,
        "o",
        color=colour,
        markersize=size,
        markeredgewidth=0,
        alpha=0.8,
        rasterized=is_downsampled,
    )


def _truncate_label(text: str) -> str:
    return text if len(text) <= 24 else text[:23] + "…"


def _annotate_point(
    ax: Any, text: str, x: float, y: float, offset: tuple[int, int], **style: Any
) -> None:
    ax.annotate(
        _truncate_label(text),
        (x, y),
        offset,
        textcoords="offset points",
        fontsize=8,
        parse_math=False,
        **style,
    )


def _clip_infinite_values(neg_log10_pvalues: Floats) -> tuple[Floats, float]:
    """Return `neg_log10_pvalues` clipped at 1.1 × their finite maximum, and the clipping limit."""
    y_limit = 1.1 * neg_log10_pvalues[np.isfinite(neg_log10_pvalues)].max(initial=1)
    return np.minimum(neg_log10_pvalues, y_limit), y_limit


def plot_pvalue_quantiles(
    neg_log10_pvalues: Floats, pvalue_label: str, inflation: float, ax: Any
) -> Any:
    """Draw a Q-Q plot of −log10 p, with a pointwise 95% band for independent null tests."""
    ax = _prepare_axes(ax, "expected −log₁₀ p", f"observed −log₁₀ {pvalue_label}")
    observed_quantiles = np.sort(
        _clip_infinite_values(neg_log10_pvalues)[0][~np.isnan(neg_log10_pvalues)]
    )
    count = max(len(observed_quantiles), 1)
    ranks = np.unique(np.geomspace(1, count, 200).round())
    lower_bounds, upper_bounds = (
        -np.log10(special.betaincinv(ranks, count + 1 - ranks, q)) for q in (0.975, 0.025)
    )
    ax.fill_between(
        -np.log10((ranks - 0.5) / count),
        lower_bounds,
        upper_bounds,
        color=_GREY,
        alpha=0.25,
        linewidth=0,
        label="95% band",
    )
    _draw_points(
        ax, -np.log10((np.arange(len(observed_quantiles), 0, -1) - 0.5) / count), observed_quantiles
    )
    ax.axline((0, 0), slope=1, color=_GREY, linewidth=1)
    ax.legend(frameon=False, fontsize=8, loc="upper left", title=f"λ = {inflation:.3f}")
    return ax


def _compute_genome_coordinates(count: int, chrom: Any, pos: Any) -> tuple[Floats, Ints, list[Any]]:
    """Return each term's genome-wide coordinate and chromosome index, and the chromosome names."""
    for name, values in {"chrom": chrom, "pos": pos}.items():
        if values is not None and np.shape(values) != (count,):
            raise ParameterError(
                t"{Option(name)} must have one value for each of the {count:,} terms; got shape "
                t"{np.shape(values)}. Pass a vector in the order of the terms."
            )
    x = np.arange(count, dtype=float) if pos is None else np.array(pos, float)
    if chrom is None:
        return x, np.zeros(count, np.int64), []
    labels = list(map(str, chrom))
    numbers = {name: name.removeprefix("chr") for name in labels}
    names = sorted(
        numbers, key=lambda name: int(numbers[name]) if numbers[name].isdecimal() else np.inf
    )
    chromosome_indices = np.array(
        list(map({name: i for i, name in enumerate(names)}.get, labels)), np.int64
    )
    lower_bounds, upper_bounds = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    np.minimum.at(lower_bounds, chromosome_indices, x)
    np.maximum.at(upper_bounds, chromosome_indices, x)
    lengths = upper_bounds - lower_bounds + max((upper_bounds - lower_bounds).sum() / 200, 1)
    return (
        x + (lengths.cumsum() - lengths - lower_bounds)[chromosome_indices],
        chromosome_indices,
        names,
    )


def plot_manhattan(
    neg_log10_pvalues: Floats,
    pvalue_label: str,
    names: dict[int, str],
    threshold: tuple[float, str],
    chrom: Any,
    pos: Any,
    ax: Any,
) -> Any:
    """Draw a Manhattan plot. `names` labels terms by index, and `threshold` is (value, label)."""
    neg_log10_pvalues, y_limit = _clip_infinite_values(neg_log10_pvalues)
    x, chromosome_indices, chromosomes = _compute_genome_coordinates(
        len(neg_log10_pvalues), chrom, pos
    )
    ax = _prepare_axes(
        ax, "chromosome" if chromosomes else "position of term", f"−log₁₀ {pvalue_label}"
    )
    for parity, colour in enumerate((_BLUE, _LIGHT_BLUE)[: max(len(chromosomes), 1)]):
        is_included = ~np.isnan(neg_log10_pvalues) & (chromosome_indices % 2 == parity)
        _draw_points(ax, x[is_included], neg_log10_pvalues[is_included], colour, len(x))
    if chromosomes:
        tick_positions = np.bincount(chromosome_indices, x) / np.bincount(chromosome_indices)
        tick_stride = len(chromosomes) // _MAX_TICK_LABELS + 1
        ax.set_xticks(
            tick_positions[::tick_stride],
            list(map(_truncate_label, chromosomes[::tick_stride])),
            fontsize=7,
            parse_math=False,
        )
    ax.axhline(threshold[0], color=_ORANGE, linewidth=1, linestyle="--", label=threshold[1])
    label_positions: list[tuple[float, float]] = []
    for term, name in names.items():
        y = neg_log10_pvalues[term]
        overlaps_label = any(
            abs(x[term] - label_x) < np.ptp(x) / 8 and abs(y - label_y) < y_limit / 25
            for label_x, label_y in label_positions
        )
        if not overlaps_label and not np.isnan(y):
            is_right_aligned = x[term] > x.min() + 0.8 * np.ptp(x)
            _annotate_point(
                ax,
                name,
                x[term],
                y,
                (-4 if is_right_aligned else 4, 1),
                ha="right" if is_right_aligned else "left",
            )
            label_positions.append((x[term], y))
    ax.legend(frameon=False, fontsize=8, loc="lower right", bbox_to_anchor=(1, 1))
    return ax


def plot_search_path(steps: Table, measure: str, ax: Any) -> Any:
    """Plot the column `measure` of `steps` against the step number."""
    ax = _prepare_axes(ax, "step", _MEASURE_LABELS.get(measure, measure.upper()))
    x = np.arange(1, len(steps) + 1)
    y = steps[measure]
    ax.plot(x, y, color=_GREY, linewidth=1)
    for action, marker, colour in (("add", "^", _BLUE), ("drop", "v", _ORANGE)):
        is_action = steps["action"] == action
        if is_action.any():
            ax.plot(x[is_action], y[is_action], marker, color=colour, markersize=5, label=action)
    tick_slice = slice(None, None, len(steps) // _MAX_TICK_LABELS + 1)
    moves = [
        _truncate_label(("+" if step["action"] == "add" else "−") + str(step["term"]))
        for step in steps[tick_slice]
    ]
    ax.set_xticks(
        x[tick_slice], moves, rotation=90 if len(moves) > 4 else 0, fontsize=8, parse_math=False
    )
    if len(steps):
        ax.legend(frameon=False, fontsize=8)
    return ax


def plot_measure_by_size(
    size: Ints, values: Floats, selected_size: int, measure: str, ax: Any
) -> Any:
    """Plot `values` of `measure` against the model size, and mark `selected_size`."""
    ax = _prepare_axes(ax, "number of terms", _MEASURE_LABELS.get(measure, measure.upper()))
    ax.plot(size, values, "o-", color=_BLUE, markersize=4, linewidth=1)
    ax.axvline(selected_size, color=_ORANGE, linewidth=1, linestyle="--", label="selected")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(frameon=False, fontsize=8)
    return ax


def plot_errors_by_size(errors: Table, selected_size: int | None, ax: Any) -> Any:
    """Plot the held-out error ± one standard error against the model size."""
    size, mse, stderr = errors["size"], errors["mse"], errors["stderr"]
    ax = plot_measure_by_size(
        size, mse, int(mse.argmin()) if selected_size is None else selected_size, "cv", ax
    )
    ax.fill_between(size, mse - stderr, mse + stderr, color=_BLUE, alpha=0.2, linewidth=0)
    # Nearly saturated models can have errors that are orders of magnitude larger.
    ax.set_ylim(top=min(ax.get_ylim()[1], 2 * mse[0]), bottom=max(ax.get_ylim()[0], 0))
    return ax


def plot_selection_frequencies(table: Table, ax: Any) -> Any:
    """Draw a bar chart of the selection frequency of each term."""
    ax = _prepare_axes(ax, "selection frequency", "")
    bar_positions = np.arange(len(table))
    is_significant = table["pvalue"] <= 0.05
    for mask, colour, label in (
        (is_significant, _ORANGE, "p ≤ 0.05"),
        (~is_significant, _BLUE, None),
    ):
        if mask.any():
            ax.barh(bar_positions[mask], table["frequency"][mask], color=colour, label=label)
    ax.set_yticks(
        bar_positions,
        [_truncate_label(str(term)) for term in table["term"]],
        parse_math=False,
        fontsize=8,
    )
    ax.set(xlim=(0, 1), ylim=(max(len(table), 5) - 0.4, -0.6))
    if is_significant.any():
        ax.legend(frameon=False, fontsize=8, loc="lower right")
    return ax


def plot_against_fitted(
    fitted_values: Floats, residuals: Floats, show_actual: bool, ax: Any
) -> Any:
    """Plot the residuals, or with `show_actual` the response, against the fitted values."""
    ax = _prepare_axes(
        ax, "predicted" if show_actual else "fitted", "actual" if show_actual else "residual"
    )
    slope = 1 if show_actual else 0
    _draw_points(ax, fitted_values, residuals + slope * fitted_values)
    ax.axline((fitted_values[0], slope * fitted_values[0]), slope=slope, color=_GREY, linewidth=1)
    return ax


def plot_normal_quantiles(studentized_residuals: Floats, ax: Any) -> Any:
    """Draw a normal Q-Q plot of the studentized residuals."""
    ax = _prepare_axes(ax, "normal quantile", "studentized residual")
    values = np.sort(studentized_residuals[np.isfinite(studentized_residuals)])
    _draw_points(ax, special.ndtri((np.arange(len(values)) + 0.5) / max(len(values), 1)), values)
    ax.axline((0, 0), slope=1, color=_GREY, linewidth=1)
    return ax


def plot_influence(
    leverage: Floats, studentized_residuals: Floats, cooks_distances: Floats, rows: Ints, ax: Any
) -> Any:
    """Plot studentized residuals against leverage, labelling the 3 largest Cook's distances."""
    ax = _prepare_axes(ax, "leverage", "studentized residual")
    finite_rows = np.isfinite(studentized_residuals).nonzero()[0]
    _draw_points(ax, leverage[finite_rows], studentized_residuals[finite_rows])
    ax.axhline(0, color=_GREY, linewidth=1)
    for i in finite_rows[cooks_distances[finite_rows].argsort()[-3:]]:
        ax.plot(leverage[i], studentized_residuals[i], "o", color=_ORANGE, markersize=5)
        _annotate_point(
            ax, f"row {rows[i]}", leverage[i], studentized_residuals[i], (-4, 3), ha="right"
        )
    return ax
