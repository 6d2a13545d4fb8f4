"""The test statistics that the screening pipeline can evaluate."""
