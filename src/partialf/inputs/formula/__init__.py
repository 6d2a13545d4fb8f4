"""Parsing model formulas, and evaluating the Python expressions in them."""
