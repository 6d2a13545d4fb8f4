"""Statistical inference: coefficients, covariances, criteria and the F distribution."""
