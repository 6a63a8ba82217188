"""Keeps other projects' folders off this process's import path.

A project that is installed beside sandboxd with `pip install -e` puts its source folder there, and so does
PYTHONPATH. A command could then plant a module that some library tries to import, and the host would run it.
"""

import os
import sys
from importlib.util import find_spec

dropped: list[str] = []


def drop_foreign_folders() -> None:
    grpc = find_spec("grpc")
    libraries = os.path.dirname(os.path.dirname(grpc.origin)) if grpc and grpc.origin else None
    prefixes = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    dropped.extend(folder for folder in sys.path if folder != libraries and not folder.startswith(prefixes))
    sys.path[:] = [folder for folder in sys.path if folder not in dropped]
