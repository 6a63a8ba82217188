"""The daemon and the command line. Nothing here is a public Python API: use sandboxd_client."""
