"""Adapters that present arrays, tables and series as a `Frame`."""
