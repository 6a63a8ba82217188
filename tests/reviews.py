"""Runs `sandboxd policy` in this process, which is many times quicker than starting it."""

import os
from types import SimpleNamespace

import pytest
from scenes import write

from sandboxd.cli.main import main


class Reviewer:
    """A scratch home with a workspace in it, and no daemon."""

    def __init__(self, root, monkeypatch, capfd):
        self.root, self.home, self.ws, self._capfd = root, root / "home", root / "home" / "ws", capfd
        (self.ws / ".git").mkdir(parents=True)
        for name in [name for name in os.environ if name.startswith(("XDG_", "GIT_", "SANDBOXD_", "SSH_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.setattr("sandboxd.imports.drop_foreign_folders", lambda: None)  # pytest needs its sys.path
        monkeypatch.chdir(self.ws)

    def file(self, text, name="policy.toml"):
        write(self.ws / name, f"version = 1\n{text}\n")
        return name

    def policy(self, *arguments):
        with pytest.raises(SystemExit) as ending:
            main(["policy", *map(str, arguments)])
        out, err = self._capfd.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)
