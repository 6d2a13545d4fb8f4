"""The public functions, which validate options, run a computation and attach labels."""
