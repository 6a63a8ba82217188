"""The built-in policies: a file for each mode, and the lists that they share."""
