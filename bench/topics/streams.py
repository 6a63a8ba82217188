"""How fast output leaves a sandbox."""

import subprocess
from collections.abc import Iterable, Iterator

from bench.measure import Comparison
from bench.site import Site

SIZE = 10**9
SOURCE = ["head", "-c", str(SIZE), "/dev/zero"]


def comparisons(site: Site) -> Iterator[Comparison]:
    with site.client.sandbox(workspace=site.workspace) as box:
        yield Comparison(
            "1 GB through box.stream",
            lambda: drain(chunk.stdout for chunk in box.stream(SOURCE)),
            "plain pipe",
            through_a_pipe,
            target=4,  # a quarter of its throughput
            rounds=5,
            warm_up=1,
        )


def through_a_pipe() -> None:
    with subprocess.Popen(SOURCE, stdout=subprocess.PIPE, bufsize=0) as source:
        drain(iter(lambda: source.stdout.read(1 << 16), b""))  # a pipe holds no more by default


def drain(chunks: Iterable[bytes]) -> None:
    if (received := sum(map(len, chunks))) != SIZE:
        raise RuntimeError(f"cannot time a stream that lost data: {received} of {SIZE} bytes came")
