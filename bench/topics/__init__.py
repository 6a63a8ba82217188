"""One file for each topic; see the package above for its shape."""
