"""Access to the raw values of X. Sources apply no weights and compute no statistics."""
