"""What it costs to run a command that does nothing."""

import dataclasses
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial

from bench import peers
from bench.measure import Comparison
from bench.site import SANDBOXD, Site, succeeded
from sandboxd_api.v1 import sandbox_pb2 as pb


def comparisons(site: Site) -> Iterator[Comparison]:
    def one_shot(**options: object) -> None:
        succeeded(site.client.run(["true"], workspace=site.workspace, **options))

    def cli(*options: str) -> None:
        site.host(SANDBOXD, "run", *options, "--", "true")

    def stop() -> None:
        subprocess.run([SANDBOXD, "stop"], capture_output=True, check=True)

    with site.client.sandbox(workspace=site.workspace) as box:
        warm = partial(Comparison, peer_name="bare bwrap", peer=peers.bwrap(site), rounds=30, streak=20)
        yield warm('warm box.run(["true"]), 20 in a row', lambda: succeeded(box.run(["true"])), target=0.25)
        yield warm("the same, call by call", lambda: succeeded(box.run(["true"])), target=0.35, rounds=300, streak=1)
        # The blocking client skips the first, by the front door.
        yield warm("one gRPC round trip", lambda: site.client._connect().GetStatus(pb.GetStatusRequest()))
        yield warm("starting true alone", lambda: subprocess.run(["true"], check=True))
    apart = partial(Comparison, peer_name="sandlock", peer=peers.sandlock(site), rounds=40, pause=0.1)
    yield apart("one-shot client.run, 100 ms apart", one_shot, target=1)
    policies = ({"env": {"set": {"CALL": str(number)}}} for number in itertools.count())
    yield apart(
        "the same, with a new policy each time: a variable", lambda: one_shot(policy=next(policies)), target=1.5
    )
    folders = iter([tempfile.mkdtemp(dir=site.scratch) for _ in range(50)])
    yield apart("the same, with a new policy each time: a path", lambda: one_shot(write=[next(folders)]), target=1.5)
    yield apart("one-shot client.run on the landlock back end", lambda: one_shot(policy={"backend": "landlock"}))
    # Codex makes and removes protected names in its workspace. In ours, that would drop the spare before each call.
    twin = dataclasses.replace(site, workspace=site.scratch / "twin")
    site.host("git", "init", "-q", str(twin.workspace))
    program = partial(Comparison, peer_name="codex sandbox", peer=peers.codex(twin), target=0.3, rounds=30, pause=0.1)
    yield program("sandboxd run -- true, daemon up", cli)
    calls = itertools.count()
    yield program("the same, with a new --env each time", lambda: cli("--env", f"CALL={next(calls)}"))
    yield Comparison("sandboxd run -- true, no daemon yet", cli, "srt", peers.srt(site), 1.5, 12, 1, 0.1, before=stop)
