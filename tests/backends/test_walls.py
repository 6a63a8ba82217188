"""What mounts alone do not stop: sockets, pipes, processes, system calls, and the powers of root."""

import errno
import os
import secrets
import select
import socket
import subprocess
import tarfile
import termios

import pyseccomp
import pytest
from scenes import attempt, eventually, own_daemon, python, succeeds, write

from sandboxd_client import SetupError

OPEN = {"network": {"mode": "open"}}


def listen(scene, family, kind, address):
    server = scene.stack.enter_context(socket.socket(family, kind))
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def reaches(box, server):
    """The kernel queues a local connection or datagram before the sender's call returns."""
    code = f"s = socket({server.family:d}, {server.type:d}); s.connect({server.getsockname()!r}); s.send(b'x')"
    result = attempt(box, python(f"from socket import *; print('trying'); {code}"))
    assert b"trying" in result.stdout
    return bool(select.select([server], [], [], 0)[0])


def errno_of(box, call, *arguments):
    number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call)
    code = f"r = c.CDLL(None, use_errno=True).syscall(*map(c.c_long, {[number, *map(int, arguments), 0, 0, 0, 0]}))"
    return int(succeeds(box, python(f"import ctypes as c; {code}; print(c.get_errno() if r < 0 else 0)")))


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_the_hosts_loopback_is_reached_only_by_an_open_network(scene, box, kind):
    server = listen(scene, socket.AF_INET, kind, ("127.0.0.1", 0))
    assert not reaches(box, server)
    assert reaches(scene.sandbox(policy=OPEN), server)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
def test_the_hosts_unix_sockets_are_reached_only_in_full_access(scene, kind):
    addresses = [f"{scene.outside}/s", f"{scene.ws}/s", f"\0sandboxd-test-{secrets.token_hex(8)}"]
    servers = [listen(scene, socket.AF_UNIX, kind, address) for address in addresses]
    for options, expected in (({}, False), ({"policy": OPEN}, False), ({"mode": "full-access"}, True)):
        box = scene.sandbox(**options)
        assert [reaches(box, server) for server in servers] == [expected] * 3


@pytest.mark.parametrize("mode", ["read-only", "workspace-write", "full-access"])
def test_the_hosts_named_pipes_are_written_only_in_full_access(scene, mode):
    for pipe in (scene.outside / "pipe", scene.home / "pipe"):
        os.mkfifo(pipe)
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
            attempt(scene.sandbox(mode=mode), f"echo x > {pipe}")
            assert reader.read() == (b"x\n" if mode == "full-access" else b"")


def test_an_older_landlock_keeps_the_hosts_sockets_and_files_out_of_reach(scene):
    servers = [
        listen(scene, socket.AF_UNIX, kind, address)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
        for address in (f"{scene.outside}/{kind}", f"\0sandboxd-test-{secrets.token_hex(8)}")
    ]
    file = write(scene.outside / "file", "kept")
    with own_daemon(SANDBOXD_LANDLOCK_ABI="2") as daemon, daemon.client() as client:
        box = client.sandbox(workspace=scene.ws, policy=OPEN)
        assert not any(reaches(box, server) for server in servers)
        send = f"socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', {servers[2].getsockname()!r})"
        assert b"PermissionError" in attempt(box, python(f"from socket import *; {send}")).stderr
        attempt(box, python(f"import os; os.truncate('{file}', 0)"))
        succeeds(box, "mkdir a; git mv README a; " + python("import socket; socket.socketpair()"))
    assert file.read_text() == "kept"


def test_a_landlock_that_is_too_old_stops_the_run(scene):
    with own_daemon(SANDBOXD_LANDLOCK_ABI="1") as daemon, daemon.client() as client:
        with pytest.raises(SetupError, match="needs Landlock ABI 2"):
            client.run("touch ran", workspace=scene.ws)
        assert not (scene.ws / "ran").exists()
        assert client.run("true", workspace=scene.ws, mode="full-access").exit_code == 0


def test_the_hosts_processes_and_the_callers_tokens_are_out_of_sight(scene, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "SECRET")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        box = scene.sandbox()
        seen = attempt(box, "env; cat /proc/*/environ").stdout
        assert attempt(box, f"kill -0 {process.pid}").exit_code != 0
    assert b"PATH=" in seen
    assert b"SECRET" not in seen


@pytest.mark.parametrize("mode", ["workspace-write", "full-access"])
def test_a_sandbox_has_its_own_namespaces_and_no_privileges(scene, mode):
    box = scene.sandbox(mode=mode)
    links = [f"/proc/self/ns/{name}" for name in ("user", "mnt", "pid", "ipc", "uts")]
    assert set(succeeds(box, f"readlink {' '.join(links)}").split()).isdisjoint(map(os.readlink, links))
    status = dict(line.split(":\t", 1) for line in succeeds(box, "cat /proc/self/status").splitlines())
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


@pytest.mark.parametrize("mode", ["workspace-write", "full-access"])
def test_a_command_inherits_no_descriptors_and_no_signal_settings(scene, mode):
    box = scene.sandbox(mode=mode)
    assert box.run(["ls", "/proc/self/fd"]).stdout.split() == [b"0", b"1", b"2", b"3"]  # 3 is ls's own
    masks = box.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).stdout.split()[1::2]
    assert [int(mask, 16) for mask in masks] == [0, 0]


def test_the_guest_and_the_runner_cannot_be_inspected_and_the_guest_outlives_any_signal(box):
    for pid in ("1", "$PPID"):
        for script in (f"cat /proc/{pid}/environ", f"readlink -v /proc/{pid}/fd/0", f"timeout 5 strace -p {pid}"):
            assert attempt(box, script).exit_code == 1
    assert succeeds(box, "for signal in KILL STOP TERM INT SEGV; do kill -$signal 1; done; echo sent") == "sent\n"
    assert succeeds(box, "echo alive") == "alive\n"


def test_no_process_outlives_its_sandbox(scene, box):
    os.mkfifo(scene.ws / "pipe")
    with open(os.open(scene.ws / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        succeeds(box, "exec 3> pipe; setsid nohup sleep 600 > /dev/null 2>&1 &")
        assert reader.read() is None
        box.close()
        assert eventually(lambda: reader.read() == b"")


def test_risky_system_calls_are_refused(box):
    """Each has arguments that do nothing, and most get another answer from a kernel that is asked."""
    refused = {
        ("io_uring_setup",): errno.ENOSYS,
        ("io_uring_enter", -1): errno.ENOSYS,
        ("clone3",): errno.ENOSYS,
        ("keyctl", -1): errno.EPERM,
        ("add_key",): errno.EPERM,
        ("request_key",): errno.EPERM,
        ("bpf", -1): errno.EPERM,
        ("perf_event_open",): errno.EPERM,
        ("userfaultfd", 1): errno.EPERM,
        ("mount",): errno.EPERM,
        ("umount2",): errno.EPERM,
        ("open_tree", -1): errno.EPERM,
        ("chroot",): errno.EPERM,
        ("setns", -1): errno.EPERM,
        ("syslog", 10): errno.EPERM,
        ("unshare", 0x10000000): errno.EPERM,
        ("clone", 0x10000000 | 0x200): errno.EPERM,
        ("ioctl", -1, termios.TIOCSTI): errno.EPERM,
        ("ioctl", -1, termios.TIOCSTI | 1 << 32): errno.EPERM,
        ("ioctl", -1, termios.TIOCLINUX): errno.EPERM,
        ("socket", socket.AF_VSOCK, socket.SOCK_STREAM): errno.EAFNOSUPPORT,
        ("socket", socket.AF_VSOCK | 1 << 32, socket.SOCK_STREAM): errno.EAFNOSUPPORT,
        ("socket", socket.AF_PACKET, socket.SOCK_RAW): errno.EAFNOSUPPORT,
    }
    assert {call: errno_of(box, *call) for call in refused} == refused
    assert errno_of(box, "ioctl", -1, termios.TIOCGWINSZ) == errno.EBADF


def test_full_access_still_cannot_type_into_a_terminal(scene):
    assert errno_of(scene.sandbox(mode="full-access"), "ioctl", -1, termios.TIOCSTI) == errno.EPERM


def test_a_call_by_a_foreign_abi_kills_its_process(box):
    x32_getpid = 0x40000000 | 39
    result = box.run(python(f"import ctypes; ctypes.CDLL(None).syscall({x32_getpid})"))
    assert result.exit_code == (128 + 31 if os.uname().machine == "x86_64" else 0)


def test_what_root_owns_is_hidden_or_mounted_read_only(box):
    assert attempt(box, "head -c 0 /etc/shadow").exit_code != 0
    assert attempt(box, "test -w /proc/sys/vm/swappiness").exit_code != 0
    paths = ["/", "/sys", "/sys/fs/cgroup", "/dev/null", "/dev/zero", "/dev/tty", "/dev/urandom"]
    paths += ["/proc/sys", "/proc/meminfo"] if os.geteuid() == 0 else []
    code = f"import os; print([p for p in {paths} if not os.statvfs(p).f_flag & os.ST_RDONLY])"
    assert succeeds(box, python(code)) == "[]\n"
    assert succeeds(box, "echo x > /dev/null; find /dev -type b") == ""


@pytest.mark.parametrize("mode", ["workspace-write", "full-access"])
def test_tar_and_cp_cope_with_files_of_other_owners(scene, mode):
    with tarfile.open(scene.ws / "a.tar", "w") as archive:
        member = tarfile.TarInfo("theirs")
        member.uid = member.gid = 4321
        archive.addfile(member)
    if os.geteuid() == 0:
        os.chown(scene.ws / "a.tar", 4321, 4321)
    succeeds(scene.sandbox(mode=mode), "tar xf a.tar; cp -a a.tar copy; cp -a /etc/passwd .")
    assert {(scene.ws / name).stat().st_uid for name in ("theirs", "copy", "passwd")} == {os.geteuid()}
