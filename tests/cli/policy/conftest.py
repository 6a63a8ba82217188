import json
import subprocess
import sys

import pytest
from scenes import write

from sandboxd import imports
from sandboxd.cli.main import main


class Reviewer:
    """Runs `sandboxd policy` in this process, since starting Python would take most of each test's time."""

    def __init__(self, scene, capfd):
        self.scene, self.capfd = scene, capfd

    def file(self, text, name="policy.toml"):
        return write(self.scene.root / name, f"version = 1\n{text}\n")

    def run(self, *arguments):
        self.capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["policy", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, ended.value.code, *self.capfd.readouterr())

    def json(self, *arguments, code=0):
        done = self.run(*arguments, "--format", "json")
        assert done.returncode == code, done
        return json.loads(done.stdout)


@pytest.fixture
def reviewer(scene, shell_env, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # the command line edits both
    monkeypatch.setattr(imports, "dropped", [])
    return Reviewer(scene, capfd)
