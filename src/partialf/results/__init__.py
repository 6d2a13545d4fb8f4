"""The labelled, immutable result objects that the public functions return."""
