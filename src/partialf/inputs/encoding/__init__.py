"""Encoding labelled inputs as the columns and terms of a design matrix."""
