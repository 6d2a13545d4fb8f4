"""Term selection on encoded data, with terms identified by index.

`batch.run_searches` runs every greedy search. The drivers in `selection`, `cross_validation` and
`resampling` call it, and `best_subset` drives the exact search.
"""
