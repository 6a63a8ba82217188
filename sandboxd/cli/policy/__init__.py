"""`sandboxd policy`: one file for each command. They exit 0 for yes, 1 for no, and 2 for bad input."""
