"""Memory, process and processor limits by a child of the daemon's own cgroup, v2 or v1."""

import contextlib
import errno
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

_CONTROLLERS = ("memory", "pids")
_LEAF = "sandboxd-daemon"
_PERIOD = 100_000  # microseconds; the default of a new cgroup, and of a container


class Parents(NamedTuple):
    version: int
    memory: Path
    pids: Path
    cpu: Path | None
    """systemd does not always delegate this one."""


@functools.cache
def parents() -> Parents | None:
    """Where sandboxes' cgroups can be made, if anywhere."""
    if os.environ.get("SANDBOXD_CGROUPS") == "off" or sys.platform != "linux":
        return None
    own = of_process("self")
    if all(name in own and os.access(own[name], os.W_OK) for name in _CONTROLLERS):
        has_quotas = "cpu" in own and os.access(own["cpu"], os.W_OK) and (own["cpu"] / "cpu.cfs_quota_us").exists()
        return Parents(1, own["memory"], own["pids"], own["cpu"] if has_quotas else None)
    if "" in own and _delegate(own[""]):
        has_quotas = any(own[""].glob("*/cpu.max"))  # only if the controller is enabled, and built with them
        return Parents(2, own[""], own[""], own[""] if has_quotas else None)
    return None


def of_process(pid: int | str) -> dict[str, Path]:
    """A process's cgroup for each v1 controller, and under "" for v2."""
    paths: dict[str, str] = {}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        paths |= dict.fromkeys(names.split(","), path)
    found = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        fields, (kind, *_, options) = line.split(), line.partition(" - ")[2].split()
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if name in paths and Path(paths[name]).is_relative_to(fields[3]):
                found[name] = fields[4] / Path(paths[name]).relative_to(fields[3])
    return found


def _delegate(own: Path) -> bool:
    """In v2 a cgroup holds either processes or limited children, so the daemon steps down into a leaf.

    It does so only in a cgroup that it has to itself, as under a systemd unit with Delegate=yes.
    """
    try:
        if set(_CONTROLLERS) <= set((own / "cgroup.subtree_control").read_text().split()):
            return os.access(own, os.W_OK)
        members = (own / "cgroup.procs").read_text().split()
        if members != [str(os.getpid())] or not set(_CONTROLLERS) <= set(
            (own / "cgroup.controllers").read_text().split()
        ):
            return False
        (own / _LEAF).mkdir(exist_ok=True)
        (own / _LEAF / "cgroup.procs").write_text(members[0])
        (own / "cgroup.subtree_control").write_text("+memory +pids")
    except OSError:
        return False
    with contextlib.suppress(OSError):
        (own / "cgroup.subtree_control").write_text("+cpu")
    return True


def is_binding(cores: float) -> bool:
    """Whether the machine has more."""
    return cores < (os.cpu_count() or sys.maxsize)


def quota(cores: float) -> int:
    """In microseconds of each period."""
    return int(cores * _PERIOD)


def has_quota(pid: int, cores: float) -> bool:
    """Whether a process's own cgroup holds it to so many cores."""
    own = of_process(pid)
    with contextlib.suppress(OSError, KeyError, ValueError):  # no controller, or "max"
        files = [own["cpu"] / f"cpu.cfs_{name}_us" for name in ("quota", "period")] if "cpu" in own else []
        allowed, period = map(int, " ".join(file.read_text() for file in files or [own[""] / "cpu.max"]).split())
        return 0 < allowed * _PERIOD <= quota(cores) * period
    return False


class Cgroup:
    def __init__(self, where: Parents, name: str, cores: float | None = None) -> None:
        self._version = where.version
        self._memory, self._pids = where.memory / f"sandboxd-{name}", where.pids / f"sandboxd-{name}"
        self._cpu = (where.cpu / f"sandboxd-{name}", quota(cores)) if where.cpu and cores else None
        self.limits_cpu = bool(self._cpu)
        self.folders = sorted({str(self._memory), str(self._pids), str(self._cpu[0] if self._cpu else self._pids)})

    def admit(self, pid: int) -> None:
        """It takes about 10 ms, since the kernel waits for an RCU grace period."""
        for folder in self.folders:
            Path(folder).mkdir(exist_ok=True)
            Path(folder, "cgroup.procs").write_text(str(pid))

    def enforce(self, memory: int | None, processes: int | None) -> None:
        if processes:
            (self._pids / "pids.max").write_text(str(processes))
        if memory:
            (self._memory / ("memory.max" if self._version == 2 else "memory.limit_in_bytes")).write_text(str(memory))
            name, value = ("memory.swap.max", 0) if self._version == 2 else ("memory.memsw.limit_in_bytes", memory)
            if (self._memory / name).exists():  # only where the kernel accounts for swap
                (self._memory / name).write_text(str(value))
        if self._cpu:
            self._set_quota(*self._cpu)

    def _set_quota(self, folder: Path, microseconds: int) -> None:
        try:
            (folder / ("cpu.max" if self._version == 2 else "cpu.cfs_quota_us")).write_text(str(microseconds))
        except OSError as error:
            # v1 refuses a quota above that of a cgroup further up, which then holds the sandbox to less.
            if (self._version, error.errno) != (1, errno.EINVAL):
                raise

    def memory_kills(self) -> int:
        return memory_kills(self._memory, self._version)


def memory_kills(folder: Path, version: int) -> int:
    with contextlib.suppress(OSError):  # it has been removed
        events = (folder / ("memory.events" if version == 2 else "memory.oom_control")).read_text()
        return sum(map(int, re.findall(r"^oom_kill (\d+)", events, re.MULTILINE)))
    return 0


def remove(folders: list[str]) -> None:
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)
