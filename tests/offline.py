"""Runs third-party agent code, which may phone home, in a network namespace that has only loopback.

The daemon stays outside, and is reached by its unix socket. A fake model server must be started inside.
"""

import os
import shutil
import subprocess


def offline(*command):
    """The command line that runs `command` in a namespace of its own, under the same account and process id."""
    uid, gid = os.geteuid(), os.getegid()
    # `ip` wants to be root; the account then gets its own id back, in a second user namespace.
    as_root = ["--map-root-user"] if uid else []
    as_me = ["unshare", f"--map-user={uid}", f"--map-group={gid}"] if uid else []
    ip = shutil.which("ip", path=f"{os.defpath}:/usr/sbin:/sbin") or "ip"
    return ["unshare", *as_root, "--net", "sh", "-ec", '"$0" link set lo up; exec "$@"', ip, *as_me, *map(str, command)]


def environment(scene, **variables):
    """The scene's scratch home and its daemon, and none of this machine's keys or proxies."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(scene.home),
        "LANG": "C.UTF-8",
        "SANDBOXD_ADDRESS": scene.daemon.address,
        **variables,
    }


def run_offline(scene, *command, env=None, **options):
    """Runs a program in the workspace, to its end. The streams are text."""
    usual = {"cwd": scene.ws, "input": "", "capture_output": True, "text": True, "timeout": 150}
    return subprocess.run(offline(*command), env=environment(scene, **env or {}), **usual | options)
