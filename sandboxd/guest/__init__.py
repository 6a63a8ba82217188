"""What runs inside a sandbox. It uses the standard library only, and imports all that it needs at its start."""
