"""A back end takes a resolved policy and launches a guest under it. It decides nothing."""
