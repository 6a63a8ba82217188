"""Limits hold with a cgroup and without one. Every load here has a bound of its own, in case they do not."""

import contextlib
import errno
import os

import pytest
from conformance.probes import python
from conformance.targets import needs, only
from scenes import attempt, eventually, own_daemon, succeeds

from sandboxd.backends.features import Feature
from sandboxd.backends.linux import cgroup
from sandboxd_client import SandboxLostError, SetupError

FORKS = """
import os, time
for count in range(200):
    try:
        if not os.fork():
            time.sleep(20)
            os._exit(0)
    except BlockingIOError:
        print(count)
        break
else:
    time.sleep(20)
"""


def hog(megabytes, seconds):
    return python(f"import time; data = b'x' * ({megabytes} << 20); time.sleep({seconds})")


@pytest.fixture(params=["the machine's own", pytest.param("no cgroups", marks=only("native"))])
def limiting(request, scene, target):
    """Whether the daemon can refuse a fork: for root only a cgroup can."""
    if request.param == "no cgroups":
        scene.client = request.getfixturevalue("without_cgroups")
        return os.geteuid() != 0
    return os.geteuid() != 0 or target.backend == "docker" or bool(cgroup.parents())


@pytest.fixture(scope="module")
def without_cgroups():
    with own_daemon(SANDBOXD_CGROUPS="off") as daemon, daemon.client() as client:
        yield client


@pytest.fixture
def limited(scene, limiting):
    return lambda **limits: scene.sandbox(policy={"limits": limits})


@needs(Feature.LIMITS)
def test_processes_stop_at_the_limit(limited, limiting):
    box = limited(processes=20)
    if limiting:
        assert 15 <= int(succeeds(box, python(FORKS))) <= 20
    else:
        with pytest.raises(SandboxLostError, match=r"limits\.processes"):
            box.run(python(FORKS))


@needs(Feature.LIMITS)
def test_a_fork_bomb_ends_with_its_time_and_harms_no_other_sandbox(limited, limiting, box):
    bombed = limited(processes=30)
    with contextlib.nullcontext() if limiting else pytest.raises(SandboxLostError, match=r"limits\.processes"):
        bomb = "f() { if (($1)); then f $(($1 - 1)) & f $(($1 - 1)) & fi; exec sleep 20; }; (f 7) & exec sleep 20"
        assert bombed.run(bomb, timeout=0.7).ending == "timeout"
        assert succeeds(bombed, "cat /proc/[0-9]*/comm").count("sleep") == 0
    assert succeeds(box, "echo alive") == "alive\n"


@needs(Feature.LIMITS, also="landlock")
def test_a_memory_hog_is_killed_and_the_sandbox_lives_on(limited):
    box = limited(memory="100MiB")
    result = box.run(hog(400, 20))
    assert (result.ending, result.exit_code) == ("memory", 137)
    assert box.run(hog(30, 0.1)).exit_code == 0
    assert box.run("exit 3").ending == "exited"


@needs(Feature.LIMITS, also="landlock")
def test_memory_is_counted_over_the_whole_sandbox(limited):
    assert limited(memory="150MiB").run(f"for n in 1 2 3 4; do {hog(70, 20)} & done; wait -n").ending == "memory"


@needs(Feature.TEMP_LIMIT)
@pytest.mark.parametrize("limits", [{"tmp": "32MiB"}, {"memory": "128MiB"}], ids=["tmp", "memory"])
def test_the_temporary_folders_fill_up_together_and_can_be_emptied(limited, limits):
    box = limited(**limits)
    assert b"No space left" in attempt(box, "head -c 200M /dev/zero > /tmp/a").stderr
    for folder in ("/var/tmp", "/dev/shm", "/dev"):
        assert attempt(box, f"head -c 1M /dev/zero > {folder}/b").exit_code != 0
    succeeds(box, "rm /tmp/a; head -c 1M /dev/zero > /dev/shm/b")


# Each tries to take every processor, and spins until it has had its time. Prints the cores that they kept busy.
SPINNERS = """
import os, time
began = time.monotonic()
for _ in range(2):
    if not os.fork():
        os.sched_setaffinity(0, range(os.cpu_count()))
        while time.process_time() < 0.1:
            pass
        print(len(os.sched_getaffinity(0)), flush=True)
        os._exit(0)
os.wait(), os.wait()
print(0.2 / (time.monotonic() - began))
"""


@pytest.fixture
def has_quotas(request, limiting, target):
    params = request.node.callspec.params
    where = params["limiting"] != "no cgroups" and cgroup.parents()
    if where and where.version == 2 and params["target"] != "delegated":
        where = cgroup.of_process("self")[""] == where.memory and where  # a daemon that shares the tests' leaf has none
    return target.backend == "docker" or bool(target.backend != "landlock" and where and where.cpu)


@needs(Feature.CPU_LIMIT, also="landlock")
def test_commands_get_no_more_cores_than_the_limit(limited, has_quotas):
    """A busy machine can only lower the figure."""
    if has_quotas:
        assert float(succeeds(limited(cpu=0.25), python(SPINNERS)).split()[-1]) < 0.5
    else:
        assert succeeds(limited(cpu=1.5), python(SPINNERS)).split()[:2] == ["1", "1"]
        with pytest.raises(SetupError, match=r"limits\.cpu = 0\.25: less than one core"):
            limited(cpu=0.25)


def staged(scene, **options):
    return scene.sandbox(**{"stage": True, "policy": {"limits": {"disk": "8MiB"}}} | options)


def write_to(path, megabytes=12):
    return f"head -c {megabytes}M /dev/urandom > {path}"


def test_a_stage_that_passes_its_disk_fails_its_command_and_can_be_freed(scene):
    (scene.ws / "given").write_bytes(bytes(12 << 20))  # the workspace's own files do not count
    box = staged(scene)
    succeeds(box, write_to("small", 4))
    result = attempt(box, write_to("large"))
    assert (result.ending, result.exit_code) == ("disk", 137) and result.usage.disk_bytes > 8 << 20
    result = box.run("ls")
    assert result.exit_code == 0 and "limits.disk is 8.0 MiB" in result.notes[0]
    assert attempt(box, write_to("more", 1)).ending == "disk"
    result = box.run(f"rm large more && {write_to('again', 2)}")
    assert (result.exit_code, result.notes) == (0, [])
    assert attempt(box, write_to("large", 4)).ending == "disk"


@needs(Feature.DISK_LIMIT, also="landlock")
def test_a_writer_is_killed_as_it_runs_even_if_it_has_removed_its_file(scene):
    result = attempt(staged(scene), "exec 3> hidden; rm hidden; head -c 12M /dev/urandom >&3; sleep 60")
    assert result.ending == "disk" and "killed for passing limits.disk" in result.notes[0]


@only("native")
def test_a_writer_that_outlives_its_command_is_killed_and_the_next_result_says_so(scene):
    box = staged(scene)
    succeeds(box, f"mkfifo /tmp/go; (read < /tmp/go; {write_to('large')}; sleep 600) > /dev/null 2>&1 &")
    box.run("echo > /tmp/go")
    eventually(lambda: not next(info for info in scene.client.sandboxes() if info.id == box.id).busy)
    assert any("limits.disk" in note for note in box.run("true").notes)


def test_a_private_home_counts_as_disk(scene):
    assert attempt(staged(scene, mode="untrusted"), write_to("~/large")).ending == "disk"


@needs(Feature.DISK_LIMIT)
def test_caches_count_as_disk_from_one_sandbox_to_the_next(scene):
    (scene.home / ".cache").mkdir()
    with staged(scene, stage=False) as box:
        succeeds(box, f"{write_to('/tmp/large')}; {write_to('in-the-workspace')}")
        assert attempt(box, write_to("~/.cache/large")).ending == "disk"
    box = staged(scene, stage=False)
    assert box.run("true").usage.disk_bytes > 8 << 20
    assert box.run("rm ~/.cache/large").usage.disk_bytes < 1 << 20


@only("native")
def test_a_file_call_that_passes_the_disk_fails(scene):
    box = staged(scene)
    with pytest.raises(OSError) as caught:
        box.write_file("large", os.urandom(12 << 20))
    assert caught.value.errno == errno.EDQUOT
    succeeds(box, "rm large")
