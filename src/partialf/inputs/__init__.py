"""Conversion of arrays, tables and formulas to a validated `Design`."""
