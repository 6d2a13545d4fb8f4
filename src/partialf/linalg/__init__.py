"""Least-squares problems, their coordinate systems and the updatable QR factorisation."""
