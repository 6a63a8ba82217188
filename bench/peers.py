"""The other sandboxes, each as a function that runs `true`. `make bench` installs them under build/."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from bench.site import Site

NODE = Path(__file__).parents[1] / "build/node-peers/node_modules/.bin"
BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "true"]


def bwrap(site: Site) -> Callable[[], None]:
    return lambda: site.host(*BWRAP)


def codex(site: Site) -> Callable[[], None]:
    os.mkdir(settings := site.scratch / "codex")  # so that the user's own are neither read nor written
    return lambda: site.host(str(NODE / "codex"), "sandbox", "-P", ":workspace", "--", "true", CODEX_HOME=str(settings))


def srt(site: Site) -> Callable[[], None]:
    rules = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    }
    (settings := site.scratch / "srt.json").write_text(json.dumps(rules))
    return lambda: site.host(str(NODE / "srt"), "-s", str(settings), "--", "true")


def sandlock(site: Site) -> Callable[[], None]:
    from sandlock import Sandbox

    def run() -> None:
        readable = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]
        if not (result := Sandbox(fs_readable=readable, fs_writable=[str(site.workspace)]).run(["true"])).success:
            raise RuntimeError(f"cannot time a command that fails: {result}")

    return run
