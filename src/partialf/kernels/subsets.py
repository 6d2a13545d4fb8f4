"""Best-subset search by branch and bound over the submodels of a root model.

A node is a model and a list of its *free* (droppable) terms, in descending order of drop cost.
Child j drops free term j, fixes the free terms before j and leaves the terms after j free, so that
every subset is visited exactly once.

With V = (XᵀX)⁻¹ and coefficients β, dropping column c increases the RSS by β[c]² / V[c, c] and
subtracts a rank-one matrix u uᵀ from V. A node computes only u and the diagonal blocks of V.

Two bounds prune the tree. First, the RSS in a subtree is at least the RSS of its root. Second,
since V is non-increasing, dropping any set of columns increases the RSS by at least Σ β[c]² / (λ
V₀[c, c]), where λ is the largest eigenvalue of the root's V₀ scaled to unit diagonal. The second
bound is additive over terms, so unlike the first bound it prunes models that drop many
insignificant terms.

Floating-point arrays are float64 in C order.
"""

from typing import NamedTuple

from numpy import sqrt

from partialf.arrays import Flags, Floats, Ints
from partialf.kernels.vectors import forward_substitute
from partialf.runtime.jit import helper, kernel

IMPROVEMENT_RATIO = 1 - 1e-11
"""A model replaces the current best model if its score is lower by more than rounding error."""


class SubsetTree(NamedTuple):
    """The root model. Term t has the columns ``starts[t]:starts[t + 1]``, which may be empty."""

    V: Floats
    """The inverse Gram matrix (XᵀX)⁻¹, of shape (columns, columns)."""
    min_cost_factors: Floats
    """The factor 1 / (λ V[c, c]) of the additive bound for each column c, of shape (columns,)."""
    starts: Ints
    hierarchy_edges: Ints
    """The (parent, child) term indices (edges, 2). A model with a child must contain its parent."""
    scale: Floats
    offset: Floats
    """A model's score is ``rss * scale[size, rank] + offset[size, rank]``, increasing in rank."""
    bucket: Ints
    """The row index in `BestModels` for each model size, of shape (terms + 1,)."""
    min_rss: float
    """The RSS is clipped to this minimum, so that rounding error does not rank perfect fits."""


class TraversalState(NamedTuple):
    """A resumable depth-first traversal. Arrays up to `node_state` are indexed by depth first."""

    rss: Floats
    coef: Floats
    """The coefficients β of the node at each depth, of shape (depths, columns)."""
    bands: Floats
    """The bands (depths, max_width, columns) of V: ``bands[depth, k, c]`` is V[c, c + k]."""
    free_terms: Ints
    """The free term indices of the node at each depth, of shape (depths, terms)."""
    costs: Floats
    """The drop costs, additive bounds and sorted bounds of visited children (depths, 3, terms)."""
    node_state: Ints
    """The FREE_COUNT, NEXT_CHILD, RANK and DROPPED_TERM of each node, of shape (depths, 4)."""
    updates: Floats
    """The vector u of each dropped column, one per row."""
    rss_bounds: Floats
    """For each size (terms + 1,), the RSS below which that or a larger size can improve a score."""
    workspace: Floats
    """The scratch buffer (1 + max_width, max_width) of `_compute_drop_cost`."""
    term_status: Ints
    """The scratch buffer (terms,) of `_check_hierarchy`."""


class BestModels(NamedTuple):
    """The best model of each bucket. `dropped` is (buckets, terms); other arrays are (buckets,)."""

    score: Floats
    rss: Floats
    rank: Ints
    dropped: Flags


FREE_COUNT, NEXT_CHILD, RANK, DROPPED_TERM = range(4)


@helper
def _compute_drop_cost(
    coef: Floats, bands: Floats, start: int, stop: int, workspace: Floats
) -> float:
    """Return βᵀV⁻¹β for the columns ``start:stop``, by Cholesky factorisation.

    `coef` (columns,) and `bands` (max_width, columns) describe one node. Overwrites `workspace`.
    """
    width = stop - start
    for a in range(width):
        for b in range(a):
            workspace[a, b] = bands[a - b, start + b]
        workspace[a, a] = sqrt(bands[0, start + a] - forward_substitute(workspace, workspace[a], a))
        workspace[width, a] = coef[start + a]
    return forward_substitute(workspace, workspace[width], width)


@helper
def _sort_free_terms(
    tree: SubsetTree, traversal: TraversalState, depth: int, workspace: Floats
) -> None:
    """Compute the drop costs of the free terms at `depth`, and sort them in descending order.

    Insertion sort is used because the parent's order is nearly correct. Updates `traversal` in
    place and overwrites `workspace`.
    """
    starts = tree.starts
    min_cost_factors = tree.min_cost_factors
    free_terms = traversal.free_terms
    coef = traversal.coef[depth]
    bands = traversal.bands[depth]
    costs = traversal.costs[depth]
    for i in range(traversal.node_state[depth, FREE_COUNT]):
        term = free_terms[depth, i]
        start = starts[term]
        stop = starts[term + 1]
        if stop - start == 1:
            cost = coef[start] * coef[start] / bands[0, start]
            bound = coef[start] * coef[start] * min_cost_factors[start]
        else:
            cost = _compute_drop_cost(coef, bands, start, stop, workspace)
            bound = 0.0
            for column in range(start, stop):
                bound += coef[column] * coef[column] * min_cost_factors[column]
        while i > 0 and costs[0, i - 1] * (1 + 1e-9) < cost:
            free_terms[depth, i] = free_terms[depth, i - 1]
            costs[0, i] = costs[0, i - 1]
            costs[1, i] = costs[1, i - 1]
            i -= 1
        free_terms[depth, i] = term
        costs[0, i] = cost
        costs[1, i] = bound
    traversal.node_state[depth, NEXT_CHILD] = traversal.node_state[depth, FREE_COUNT] - 1


@helper
def _compute_child_node(
    tree: SubsetTree, traversal: TraversalState, depth: int, term: int, dropped_count: int
) -> None:
    """Overwrite the coefficients and bands of `traversal` at ``depth + 1``, with `term` dropped.

    `dropped_count` columns have been dropped already. The term's vectors u are written to
    `traversal.updates` from that row on.
    """
    coef = traversal.coef
    bands = traversal.bands
    updates = traversal.updates
    V = tree.V
    column_count = len(V)
    source_depth = depth
    for column in range(tree.starts[term], max(tree.starts[term + 1], tree.starts[term] + 1)):
        has_column = column < tree.starts[term + 1]
        scale = 1 / sqrt(bands[source_depth, 0, column]) if has_column else 0.0
        u = updates[dropped_count]
        effect = coef[source_depth, column] * scale if has_column else 0.0
        for k in range(column_count):
            u[k] = V[column if has_column else 0, k] * scale
        for update_index in range(dropped_count if has_column else 0):
            previous_update = updates[update_index]
            coefficient = updates[update_index, column] * scale
            for k in range(column_count):
                u[k] -= coefficient * previous_update[k]
        for k in range(column_count):
            coef[depth + 1, k] = coef[source_depth, k] - effect * u[k]
        for band_index in range(bands.shape[1]):
            offset_update = u[band_index:]
            for k in range(column_count - band_index):
                bands[depth + 1, band_index, k] = (
                    bands[source_depth, band_index, k] - u[k] * offset_update[k]
                )
        source_depth = depth + 1
        dropped_count += 1


@helper
def _check_hierarchy(
    tree: SubsetTree, traversal: TraversalState, depth: int, child: int, term_status: Ints
) -> tuple[bool, bool]:
    """Return whether the child's model satisfies the hierarchy, and whether a descendant can.

    Overwrites `term_status` (terms,).
    """
    fixed_status = 0
    free_status = 1
    dropped_status = 2
    for term_index in range(len(term_status)):
        term_status[term_index] = fixed_status
    for i in range(child, traversal.node_state[depth, FREE_COUNT]):
        term_status[traversal.free_terms[depth, i]] = free_status if i > child else dropped_status
    for ancestor_depth in range(1, depth + 1):
        term_status[traversal.node_state[ancestor_depth, DROPPED_TERM]] = dropped_status
    min_child_status = dropped_status
    for edge_index in range(len(tree.hierarchy_edges)):
        if term_status[tree.hierarchy_edges[edge_index, 0]] == dropped_status:
            child_status = term_status[tree.hierarchy_edges[edge_index, 1]]
            min_child_status = min(min_child_status, child_status)
    return min_child_status == dropped_status, min_child_status != fixed_status


@helper
def _update_rss_bounds(
    tree: SubsetTree, best_scores: Floats, max_width: int, rss_bounds: Floats
) -> None:
    """Overwrite `rss_bounds` (terms + 1,) with the bounds implied by `best_scores` (buckets,)."""
    max_bound = 0.0
    rank = tree.starts[-1]
    for size in range(len(rss_bounds) - 1, -1, -1):
        bound = (best_scores[tree.bucket[size]] - tree.offset[size, rank]) / tree.scale[size, rank]
        max_bound = rss_bounds[size] = bound if bound > max_bound else max_bound
        rank = max(rank - max_width, 0)


@kernel
def search_subtree(
    tree: SubsetTree,
    traversal: TraversalState,
    root_depth: int,
    depth: int,
    max_nodes: int,
    best_models: BestModels,
) -> tuple[int, int]:
    """Visit up to `max_nodes` nodes in the subtree at `root_depth`, resuming at `depth`.

    A `depth` of −1 starts at the root. Updates `traversal` and `best_models` in place. Returns the
    final depth, which is less than `root_depth` on completion, and the number of nodes visited.
    """
    starts = tree.starts
    scale = tree.scale
    offset = tree.offset
    bucket = tree.bucket
    node_state = traversal.node_state
    costs = traversal.costs
    best_scores = best_models.score
    term_count = len(starts) - 1
    max_width = traversal.bands.shape[1]
    visited_count = 0
    workspace = traversal.workspace
    term_status = traversal.term_status
    rss_bounds = traversal.rss_bounds
    _update_rss_bounds(tree, best_scores, max_width, rss_bounds)
    if depth < 0:
        depth += 1
        _sort_free_terms(tree, traversal, depth, workspace)
    while depth >= root_depth and visited_count < max_nodes:
        child = node_state[depth, NEXT_CHILD]
        if child < 0:
            depth -= 1
            continue
        node_state[depth, NEXT_CHILD] -= 1
        term = traversal.free_terms[depth, child]
        child_free_count = node_state[depth, FREE_COUNT] - child - 1
        size = term_count - depth - 1
        rank = node_state[depth, RANK] - (starts[term + 1] - starts[term])
        rss = traversal.rss[depth] + costs[depth, 0, child]
        bound = costs[depth, 1, child]
        is_valid = True
        can_improve = False
        rss_lower_bound = traversal.rss[depth] + bound
        for extra_drops in range(
            1, child_free_count + 1 if rss < rss_bounds[size - child_free_count] else 0
        ):
            rss_lower_bound += costs[depth, 2, extra_drops - 1]
            subset_size = size - extra_drops
            min_rank = max(rank - extra_drops * max_width, 0)
            min_rss = max(rss, rss_lower_bound, tree.min_rss)
            min_score = min_rss * scale[subset_size, min_rank] + offset[subset_size, min_rank]
            if min_score < best_scores[bucket[subset_size]] * IMPROVEMENT_RATIO:
                can_improve = True
                break
        while child_free_count > 0 and costs[depth, 2, child_free_count - 1] > bound:
            costs[depth, 2, child_free_count] = costs[depth, 2, child_free_count - 1]
            child_free_count -= 1
        costs[depth, 2, child_free_count] = bound
        if len(tree.hierarchy_edges):
            is_valid, can_be_valid = _check_hierarchy(tree, traversal, depth, child, term_status)
            can_improve &= can_be_valid
        score = max(rss, tree.min_rss) * scale[size, rank] + offset[size, rank]
        bucket_index = bucket[size]
        if is_valid and score < best_scores[bucket_index] * IMPROVEMENT_RATIO:
            best_scores[bucket_index] = score
            best_models.rss[bucket_index] = rss
            best_models.rank[bucket_index] = rank
            _update_rss_bounds(tree, best_scores, max_width, rss_bounds)
            for term_index in range(term_count):
                best_models.dropped[bucket_index, term_index] = term_index == term
            for ancestor_depth in range(1, depth + 1):
                best_models.dropped[bucket_index, node_state[ancestor_depth, DROPPED_TERM]] = True
        if can_improve:
            _compute_child_node(
                tree, traversal, depth, term, node_state[0, RANK] - node_state[depth, RANK]
            )
            free_count = node_state[depth, FREE_COUNT] - child - 1
            for i in range(free_count):
                traversal.free_terms[depth + 1, i] = traversal.free_terms[depth, child + 1 + i]
            depth += 1
            visited_count += 1
            node_state[depth, FREE_COUNT] = free_count
            node_state[depth, RANK] = rank
            node_state[depth, DROPPED_TERM] = term
            traversal.rss[depth] = rss
            _sort_free_terms(tree, traversal, depth, workspace)
    return depth, visited_count
