"""Simulations of error rates and power, which `nox -s rates` runs."""
