"""What this process imports, and from where."""

import importlib
import os
import sys
from importlib.util import find_spec
from types import ModuleType

dropped: list[str] = []


def drop_foreign_folders() -> None:
    """Keeps other projects' folders off the import path.

    A project that is installed beside sandboxd with `pip install -e` puts its source folder there, and so does
    PYTHONPATH. A command could then plant a module that some library tries to import, and the host would run it.
    """
    grpc = find_spec("grpc")
    libraries = os.path.dirname(os.path.dirname(grpc.origin)) if grpc and grpc.origin else None
    prefixes = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    dropped.extend(folder for folder in sys.path if folder != libraries and not folder.startswith(prefixes))
    sys.path[:] = [folder for folder in sys.path if folder not in dropped]


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # the import statement's own questions, which would set off importlib's LazyLoader
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def defer(*modules: str) -> None:
    """Whoever imports one of these gets a stand-in, which loads it when a name in it is first used."""
    for name in modules:
        sys.modules.setdefault(name, _Deferred(name))
