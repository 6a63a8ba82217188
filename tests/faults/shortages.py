"""The daemon runs out of descriptors, of disk, or of what its caps allow."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from faults.calls import others_are_served
from faults.kills import LIMITED
from scenes import eventually, succeeds

from sandboxd.audit.verify import verify
from sandboxd_client import Client, LimitError, SandboxdError
from sandboxd_client._daemon import Daemon

PAGE = resource.getpagesize()
OWN_MOUNTS = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]


@contextlib.contextmanager
def descriptors_left(rig, count):
    """Idle connections fill the gaps below the highest one. With a count below 0, so many more wait to be accepted."""
    daemon = rig.daemon
    usual = daemon.rlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        top = max(taken := list(map(int, os.listdir(f"/proc/{daemon.pid}/fd")))) + 1
        daemon.rlimit(resource.RLIMIT_NOFILE, (top + max(count, 0), usual[1]))
        stack.callback(daemon.rlimit, resource.RLIMIT_NOFILE, usual)
        for _ in range(top - len(taken) - min(count, 0)):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(rig.state / "run/sock"))
        if count < 0:
            eventually(lambda: daemon.num_fds() == top)
        yield


def uses(client, box, workspace):
    """One of each kind of call, each of which says whether it did its work."""

    def terminal():
        stream = box.stream("tty", terminal=(24, 80))
        return stream.wait().exit_code == 0

    def file():
        box.write_file("/tmp/file", b"ok")
        return box.read_file("/tmp/file") == b"ok"

    def tool():
        if (answer := box.call("bash", {"command": "echo ok"})).is_error:
            raise SandboxdError(answer.text)
        output, _, note = answer.text.partition("\n")  # a shortage may also come after the command
        assert output == "ok" and (not note or "did not carry over" in note), answer
        return True

    return [
        lambda: box.run("cat", stdin=b"ok").stdout == b"ok",
        terminal,
        file,
        tool,
        lambda: client.run("echo ok", workspace=workspace, policy=LIMITED).stdout == b"ok\n",
    ]


def refusals(calls):
    """Each call must work, or raise a typed error."""
    messages = []
    for call in calls:
        try:
            assert call(), call
        except (SandboxdError, OSError) as error:
            messages.append(str(error))
    return messages


def all_say(cause, messages):
    unclear = {message for message in messages if cause not in message}
    assert not unclear, "\n".join(unclear)


def no_descriptors(rig, random, counts=None):
    messages = []
    for count in counts or [random.randrange(30)]:
        with rig.sandbox(workspace=rig.ws) as box, rig.outage(), descriptors_left(rig, count):
            messages += refusals(uses(rig.client, box, rig.ws))
    all_say("Too many open files", messages)
    others_are_served(rig)
    return messages


def no_descriptors_for_a_proxy(rig, counts):
    """Returns the errors of sandboxes with HTTP rules, for counts at which their proxy cannot start."""
    policy, messages = {"network": {"http": {rig.surroundings.apis[0].host: {"allow": ["GET /"]}}}}, []
    for count in counts:
        with descriptors_left(rig, count):
            messages += refusals([lambda: rig.sandbox(policy=policy).close() == []])
    all_say("Too many open files", messages)
    return messages


@contextlib.contextmanager
def served(prefix=(), patch="", may_log_errors=False, stdin=None):
    """A daemon in the foreground. Gives a client, and the state folder as the daemon sees it."""
    code = f"{patch}\nfrom sandboxd.cli.main import main; main()"
    with tempfile.TemporaryDirectory(prefix="sandboxd-") as folder, tempfile.TemporaryFile("w+") as log:
        os.mkdir(state := f"{folder}/state")
        command = [*prefix, sys.executable, "-c", code, "serve", "--listen", address := f"unix:{folder}/sock"]
        variables = os.environ | {"SANDBOXD_HOME": state}
        # In a session of its own, since a soak finishes the fault in hand after a Ctrl-C.
        with subprocess.Popen(command, env=variables, stdin=stdin, stderr=log, start_new_session=True) as daemon:
            try:
                eventually(lambda: daemon.poll() is not None or Daemon(address).status(), 60)
                with Client(address) as client:
                    yield client, Path(f"/proc/{daemon.pid}/root{state}")
            finally:
                daemon.terminate()
        log.seek(0)
        assert may_log_errors or "Traceback" not in (said := log.read()), said


def on_a_small_disk():
    """A daemon whose state folder holds 1 MiB."""
    mount = 'mount -t tmpfs -o size=1m,mode=700 small "$SANDBOXD_HOME"; exec "$@"'
    return served([*OWN_MOUNTS, "sh", "-ec", mount, "-"])


def a_full_disk(rig, random):
    with on_a_small_disk() as (client, state):
        workspace, messages = rig.workspace(), []
        with client.sandbox(workspace=workspace) as box, client.sandbox(workspace=workspace, stage=True) as staged:
            succeeds(staged, "echo kept > staged")
            for pages in range(4):
                (state / "filler").write_bytes(b"")
                (state / "filler").write_bytes(bytes((os.statvfs(state).f_bavail - pages) * PAGE))
                messages += refusals([*uses(client, box, workspace), lambda: b"+kept" in staged.diff()])
            assert messages
            all_say("No space left", messages)
            (state / "filler").unlink()
            assert not refusals([*uses(client, box, workspace), lambda: b"+kept" in staged.diff()])
        eventually(lambda: not list(state.glob("sandboxes/*")))
        assert not verify(str(state / "audit")).problems


def too_many_sandboxes_and_calls(rig, _):
    """The caps are lowered, since 512 sandboxes would take this test's whole time."""
    patch = "from sandboxd.manager import manager; from sandboxd.server import daemon\n"
    patch += "manager.MAX_SANDBOXES, manager.MAX_CALLS, daemon.MAX_CALLS = 2, 3, 5"
    with served(patch=patch) as (client, _), contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(client.sandbox(workspace=rig.workspace())) for _ in range(2))
        with pytest.raises(LimitError, match="2 are open"):
            client.run("true", workspace=rig.ws)
        # The calls that are in flight never end, so a refusal that waited for a place would never come.
        for box, calls, refusal in ((first, 3, "3 in flight"), (second, 2, "one too many")):
            for _ in range(calls):
                next(stream := stack.enter_context(box.stream("echo up; exec sleep 600")))
            with pytest.raises(LimitError, match=refusal):
                box.run("touch ran")
            assert not os.listdir(box.info.workspace)
        stream.close()
        eventually(lambda: not refusals([lambda: first.close() == []]))
        eventually(lambda: not refusals([lambda: client.run("true", workspace=rig.ws).exit_code == 0]))


def connections_wait_for_a_descriptor(rig):
    """Returns the share of a core that the daemon took meanwhile."""
    server = "import socket; s = socket.create_server(('127.0.0.1', 8000)); print(flush=True); s.accept()[0].send(b'!')"
    daemon = rig.daemon
    # This mode does not show home, where a new name would make the guard look again, with no descriptor to do so.
    with rig.sandbox(mode="untrusted", publish=["0:8000"]) as box, contextlib.ExitStack() as stack:
        next(stack.enter_context(box.stream([sys.executable, "-c", server])))
        rig.census()  # so that no spare is on its way
        with descriptors_left(rig, -10):
            daemon.rlimit(resource.RLIMIT_NOFILE, (3, daemon.rlimit(resource.RLIMIT_NOFILE)[1]))  # even if one is freed
            visitor = stack.enter_context(socket.create_connection(("127.0.0.1", box.info.ports[8000]), 20))
            before = sum(daemon.cpu_times()[:2])
            time.sleep(0.5)
            spent = sum(daemon.cpu_times()[:2]) - before
        assert visitor.recv(1) == b"!"
        with Client() as newcomer:
            assert newcomer.attach(box.id).run("true").exit_code == 0
    return spent / 0.5


SHORTAGES = [no_descriptors, a_full_disk, too_many_sandboxes_and_calls]
