"""Translates other sandboxes' settings into a policy that grants no more. One file for each peer."""
