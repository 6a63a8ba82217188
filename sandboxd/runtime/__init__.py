"""Sandboxes and the commands in them."""
