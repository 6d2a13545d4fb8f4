"""The design matrix: a source on weighted rows, with its derived columns and its terms."""
