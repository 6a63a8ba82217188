"""What 200 open sandboxes cost."""

import contextlib
from collections.abc import Iterator

from bench.measure import Amount, Comparison
from bench.site import Site, scratch_site, succeeded

COUNT = 200


def comparisons(site: Site) -> Iterator[Comparison | Amount]:
    def memory() -> float:
        return sum(process.memory_full_info().pss for process in (daemon, *daemon.children(recursive=True))) / 1e6

    with contextlib.ExitStack() as stack:
        boxes = [stack.enter_context(site.client.sandbox(workspace=site.workspace))]
        succeeded(boxes[0].run(["true"]))
        daemon = site.daemon()
        with_one = memory()
        while len(boxes) < COUNT:
            boxes.append(stack.enter_context(site.client.sandbox(workspace=site.workspace)))
            succeeded(boxes[-1].run(["true"]))
        yield Amount(f"PSS for each of {COUNT} sandboxes", (memory() - with_one) / (COUNT - 1), "MB", target=10)
        other = stack.enter_context(scratch_site())
        alone = stack.enter_context(other.client.sandbox(workspace=other.workspace))
        yield Comparison(
            f"warm call, {COUNT} sandboxes open",
            lambda: succeeded(boxes[0].run(["true"])),
            "a daemon with one",
            lambda: succeeded(alone.run(["true"])),
            target=1.3,
            rounds=300,
        )
