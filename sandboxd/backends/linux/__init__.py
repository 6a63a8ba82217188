"""What the Bubblewrap and Docker back ends share, since the same kernel is under both."""
