"""Compares, checks and imports policies. Nothing here takes part in enforcing one."""
