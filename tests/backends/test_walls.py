"""Bubblewrap's walls, beyond what the conformance suite asks of every back end."""

import os
import tarfile

import pytest
from scenes import attempt, own_daemon, python, succeeds

from sandboxd_client import SetupError


def test_a_landlock_that_is_too_old_stops_the_run(scene):
    with own_daemon(SANDBOXD_LANDLOCK_ABI="1") as daemon, daemon.client() as client:
        with pytest.raises(SetupError, match="needs Landlock ABI 2"):
            client.run("touch ran", workspace=scene.ws)
        assert not (scene.ws / "ran").exists()
        assert client.run("true", workspace=scene.ws, mode="full-access").exit_code == 0


def test_full_access_has_its_own_namespaces_and_no_privileges(scene):
    box = scene.sandbox(mode="full-access")
    links = [f"/proc/self/ns/{name}" for name in ("user", "mnt", "pid", "ipc", "uts")]
    assert set(succeeds(box, f"readlink {' '.join(links)}").split()).isdisjoint(map(os.readlink, links))
    status = dict(line.split(":\t", 1) for line in succeeds(box, "cat /proc/self/status").splitlines())
    assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")


def test_full_access_inherits_no_descriptors_and_no_signal_settings(scene):
    box = scene.sandbox(mode="full-access")
    assert box.run(["ls", "/proc/self/fd"]).stdout.split() == [b"0", b"1", b"2", b"3"]  # 3 is ls's own
    masks = box.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).stdout.split()[1::2]
    assert [int(mask, 16) for mask in masks] == [0, 0]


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
