"""macOS. This back end has not been run on a Mac, so it serves only after its canaries have held."""
