"""The profile allows what the policy's own verdicts do, as far as the evaluator in sbpl.py reads it rightly."""

import json
import os
import random
import re

import pytest
from backends.seatbelt.sbpl import Profile, ProfileError
from scenes import write

from sandboxd.backends.base import Stores
from sandboxd.backends.seatbelt import violations
from sandboxd.backends.seatbelt.backend import Seatbelt
from sandboxd.backends.seatbelt.plan import SeatbeltPlan
from sandboxd.hostfs.paths import ancestors
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.load import json_layer, load
from sandboxd.policy.paths.verdicts import judge
from sandboxd.policy.protect import protect
from sandboxd.policy.resolve import Caller, DaemonInstall, resolve
from sandboxd_api.errors import LimitError
from sandboxd_client import PolicyError, RefusedError

MODES = ["read-only", "workspace-write", "full-access", "untrusted"]
NAMES = ["a", "ab", "a b", "a.b", 'q")) (allow default) ;', "back\\slash", "two\nlines", "é中", "x=y", "-D", "(a|b)+$"]
BUILT_IN = ["ws/.mcp.json", "ws/.git/config", "ws/.git/hooks/x", "ws/.git/objects/x", "home/.ssh/key", "home/.cache/x"]
READS = ["file-read-data", "file-read-xattr", "file-clone", "process-exec"]
WRITES = ["file-write-data", "file-write-mode", "file-link"]
POLICIES = int(os.environ.get("EXAMPLES", 30))
PROXY = 4000


def planned(top, policy):
    for folder in ("ws", "home"):
        (top / folder).mkdir(exist_ok=True)
    home, state = str(top / "home"), str(top / "home/state")
    caller, host = Caller(str(top / "ws"), None, {"HOME": home}), DaemonInstall(home, state=(state,))
    resolved = resolve(load([json_layer(json.dumps(policy))]), caller, host, FsSnapshot())
    stages = {root: f"{state}/0a/stage/{number}" for number, root in enumerate(resolved.staged)}
    return SeatbeltPlan(
        resolved, protect(resolved, FsSnapshot()), Stores(f"{state}/0a", f"{state}/caches", stages, True)
    )


def profile_of(top, policy):
    return Profile(*planned(top, policy).profile(PROXY))


def random_case(top, chance, mode):
    """Makes a tree with symlinks. Returns a policy for it, and names to ask about, some of which do not exist."""
    folders = [top / name for name in ("ws", "home", "outside")]
    for _ in range(chance.randint(2, 8)):
        folders.append(chance.choice(folders) / chance.choice(NAMES))
    files = [write(path) for path in (*(folder / "file" for folder in folders), *(top / name for name in BUILT_IN))]
    write(top / "ws/.git/HEAD", "ref: refs/heads/main\n")
    links = []
    for number in range(chance.randint(0, 3)):
        link, target = chance.choice(folders) / f"link{number}", chance.choice(folders + files + links)
        link.symlink_to(os.path.relpath(target, link.parent))
        links.append(link)
    named, filesystem = sorted({*folders[1:], *files, *links, chance.choice(folders) / "missing/deep"}), {}
    for path in chance.sample(named, chance.randint(1, 6)):
        filesystem.setdefault(chance.choice(["read", "write", "hide"]), []).append(str(path))
    asked = [*named, *(folder / name for folder in folders + links for name in ("new", "file", "file2"))]
    return {"mode": mode, "filesystem": filesystem, "stage": chance.random() < 0.3}, [*map(str, asked), "/tmp/x", "/x"]


@pytest.fixture(params=MODES)
def cases(request, root):
    chance, found = random.Random(request.param), []
    for number in range(POLICIES * 5):
        policy, names = random_case(root / str(number), chance, request.param)
        try:
            found.append((planned(root / str(number), policy), names))
        except (PolicyError, RefusedError):
            continue
        if len(found) == POLICIES:
            return found
    pytest.fail("too few of the random policies are valid")


@pytest.mark.integration
def test_on_random_policies_the_profile_gives_each_verdict_and_lets_no_restricted_path_move(cases):
    seen = set()
    for plan, names in cases:
        text, parameters = plan.profile(PROXY)
        assert "sandboxd-test-" not in text and not any(name in text for name in NAMES[2:])
        profile, disk = Profile(text, parameters), FsSnapshot()
        for name in names:
            seen |= check_verdicts(plan, profile, name, disk)
        check_pins(plan, profile, disk)
    assert len(seen) == 4


def check_verdicts(plan, profile, name, disk):
    """In a stage, the verdict holds for the copy, and the host's own file cannot be written."""
    in_copy, (real, links), seen = plan.stores.in_copy, disk.trace(name), set()
    for action, operations in (("read", READS), ("write", WRITES)):
        verdict = judge(plan.protection, action, name, disk)
        reachable = all(profile.decide("file-read-metadata", in_copy(link)) for link in links)
        for operation in operations:
            assert (reachable and bool(profile.decide(operation, in_copy(real)))) == verdict.allowed, (operation, name)
            if in_copy(real) != real and (action == "write" or (reachable and not verdict.allowed)):
                assert not profile.decide(operation, real), (operation, name)
        if verdict.allowed:  # realpath looks at each folder on the way
            assert all(profile.decide("file-read-metadata", folder) for folder in ancestors(in_copy(real))), name
        seen.add((action, verdict.allowed))
    if not judge(plan.protection, "write", real, disk).allowed:
        assert not profile.decide("file-write-create", in_copy(real)), name
    elif os.path.basename(real) == "new":
        assert profile.decide("file-write-create", in_copy(real)) and profile.decide("file-write-unlink", in_copy(real))
    return seen


def check_pins(plan, profile, disk):
    """Whatever leads to a restricted name can be neither taken away nor put in place."""
    restricted = [name for name in plan.protection.names if not judge(plan.protection, "write", name, disk).allowed]
    ends = {plan.stores.in_copy(end) for name in restricted for end in (disk.real(name), *disk.trace(name).links)}
    for path in {path for end in ends for path in (end, *ancestors(end))} - {"/"}:
        assert not profile.decide("file-write-unlink", path) and not profile.decide("file-write-create", path), path


@pytest.mark.parametrize("mode", MODES)
def test_on_random_networks_only_the_proxy_and_the_listed_ports_are_open(root, mode):
    chance, ports = random.Random(mode), [22, 443, 3000, 5432, 8080]
    for kind in ["none", "allowlist", "open"] * 3:
        reached, served = (chance.sample(some, chance.randint(0, 2)) for some in (ports[:2], ports[2:]))
        network = {"mode": kind} | ({"allow": ["example.com", "*.example.org:22"]} if kind == "allowlist" else {})
        network |= {} if kind == "open" else {"host_ports": reached, "publish": served}
        profile, is_open = profile_of(root, {"mode": mode, "network": network}), kind == "open"
        for port in (*ports, PROXY):
            for protocol, host in [("tcp", "127.0.0.1"), ("tcp", "::1"), ("udp", "127.0.0.1"), ("tcp", "192.0.2.1")]:
                listed = protocol == "tcp" and host != "192.0.2.1" and port in (PROXY, *reached, *served)
                assert profile.decide("network-outbound", remote=(protocol, host, port)).allowed == (is_open or listed)
            for operation in ("network-bind", "network-inbound"):
                assert profile.decide(operation, local=("tcp", "::1", port)).allowed == (is_open or port in served)
        assert profile.decide("network-outbound", "/private/var/run/mDNSResponder").allowed == is_open
        if mode != "full-access":
            assert profile.decide("mach-lookup", global_name="com.apple.trustd.agent").allowed == (kind != "none")


@pytest.mark.parametrize("mode", MODES)
def test_the_daemons_socket_is_closed_in_every_mode_and_the_hosts_unless_named(root, mode):
    os.mknod(named := root / "named", 0o140600)
    profile = profile_of(root, {"mode": mode, "network": {"mode": "open", "unix_sockets": [str(named)]}})
    paths = [named, root / "ws/other", root / "home/state/run/sock"]
    assert [profile.decide("network-outbound", str(p)).allowed for p in paths] == [True, mode == "full-access", False]


@pytest.mark.parametrize("mode", ["read-only", "workspace-write", "untrusted"])
def test_nothing_outside_can_be_inspected_or_made_to_act_for_a_command(root, mode):
    profile = profile_of(root, {"mode": mode, "network": {"mode": "open"}})
    for operation, facts in [
        ("signal", {"target": "others"}),
        ("process-info-pidinfo", {"target": "others"}),
        ("sysctl-read", {"sysctl_name": "kern.procargs2.1"}),
        ("nvram-set", {}),
        ("appleevent-send", {}),
        ("lsopen", {}),
        ("user-preference-write", {}),
        ("mach-lookup", {"global_name": "com.apple.coreservices.launchservicesd"}),
        ("mach-lookup", {"global_name": "com.apple.cfprefsd.agent"}),
        ("mach-lookup", {"xpc_service_name": "com.apple.anything"}),
        ("system-fcntl", {"fcntl_command": 110}),
        ("file-read-data", {"path": "/dev/ttys001"}),
        ("file-ioctl", {"path": "/dev/ttys001"}),
    ]:
        assert not profile.decide(operation, **facts), operation
    assert all(profile.decide(operation, target="same-sandbox") for operation in ("signal", "process-info-pidinfo"))


def test_a_path_that_seatbelt_cannot_take_is_refused_by_name(root):
    plan = planned(root, {"filesystem": {"hide": ["/".join(["x" * 200] * 6)]}})
    (refusal,) = Seatbelt.refusals(plan.resolved, plan.protection)
    assert re.search(r"cannot enforce filesystem.hide.*1,024 bytes", refusal.reason)
    assert issubclass(refusal.error, LimitError)
    with pytest.raises(ProfileError):
        Profile(*plan.profile(PROXY))


def test_the_evaluator_ranks_rules_as_described():
    rules = '(deny default) (allow file-read*) (deny file-read* (subpath "/a")) (allow file-read* (literal "/a/b"))'
    rules += '(allow file-write-create (literal (param "P"))) (deny file-write* (subpath "/"))'
    profile = Profile(f"(version 1) {rules}", {"P": "/w"})
    assert [profile.decide("file-read-data", p).allowed for p in ("/ab", "/a", "/a/b", "/a/b/c")] == [1, 0, 1, 0]
    assert profile.decide("file-write-create", "/w") and not profile.decide("file-write-mode", "/w")
    assert not profile.decide("signal")
    for wrong in (
        "(allow file-reed*)",
        '(allow signal (literal (param "Q")))',
        '(allow signal (remote ip "a:1"))',
        "(",
    ):
        with pytest.raises(ProfileError):
            Profile(f"(version 1) {wrong}", {})


@pytest.mark.parametrize(
    ("message", "meaning"),
    [
        ("Sandbox: cat(94) deny(1) file-read-data /a b/c\nsandboxd-0a", ("read", "/a b/c")),
        ("3 duplicate reports for Sandbox: a b(9) deny(1) file-write-create /a\nb\nsandboxd-0a", ("write", "/a\nb")),
        ("Sandbox: nc(9) deny(1) network-outbound remote:*:443\nsandboxd-0a", ("network", "*:443")),
        ("Sandbox: nc(9) deny(1) network-outbound /private/var/run/s\nsandboxd-0a", ("socket", "/private/var/run/s")),
        ("Sandbox: nc(9) deny(1) network-bind local:*:8080\nsandboxd-0a", ("listen", "*:8080")),
        ("Sandbox: cat(9) deny(1) file-read-data /a\nsandboxd-ff\nsandboxd-0a", ("read", "/a\nsandboxd-ff")),
        ("Sandbox: node(9) deny(1) mach-lookup com.apple.logd\nsandboxd-0a", None),
        (None, None),
    ],
)
def test_an_entry_of_the_log_gives_its_sandbox_kind_and_target(message, meaning):
    assert violations.parse(json.dumps({"eventMessage": message}).encode()) == (meaning and ("sandboxd-0a", *meaning))
