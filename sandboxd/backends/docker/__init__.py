"""One container for each sandbox, on a local Linux engine."""
