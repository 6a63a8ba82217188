"""What it costs to run a command that does nothing."""

from collections.abc import Iterator
from functools import partial

from bench.measure import Comparison
from bench.site import SANDBOXD, Site, succeeded

BWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "true"]


def comparisons(site: Site) -> Iterator[Comparison]:
    against_bwrap = partial(Comparison, peer_name="bare bwrap", peer=lambda: site.host(*BWRAP))

    with site.client.sandbox(workspace=site.workspace) as box:
        yield against_bwrap('warm box.run(["true"])', lambda: succeeded(box.run(["true"])), target=0.35, rounds=300)
    yield against_bwrap(
        "one-shot client.run, 100 ms apart",
        lambda: succeeded(site.client.run(["true"], workspace=site.workspace)),
        rounds=40,
        pause=0.1,
    )
    yield against_bwrap("sandboxd run -- true", lambda: site.host(SANDBOXD, "run", "--", "true"), rounds=30, pause=0.1)
