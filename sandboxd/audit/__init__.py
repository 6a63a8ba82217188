"""The audit log: hash-chained JSON Lines. docs/audit.md gives the format."""
