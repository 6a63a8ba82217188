"""Times sandboxd against peers, in turns and in the same run.

Each file in topics/ has a `comparisons(site)` that yields `Comparison`s. Each is measured while the generator is
paused, so a `with` block around the `yield` holds what it needs.
"""
