"""What it costs to stage a large tree."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.measure import Comparison
from bench.site import Site, succeeded

FOLDERS, FILES = 1000, 100  # in each


def comparisons(site: Site) -> Iterator[Comparison]:
    for number in range(FOLDERS):
        (folder := site.workspace / "src" / str(number // 30) / str(number)).mkdir(parents=True)
        for name in range(FILES):
            (folder / f"{name}.py").touch()
    site.host("git", "add", ".")  # an index that grows with the tree, as a real one does

    def start(workspace: Path, mode: str) -> None:
        succeeded(site.client.run(["true"], workspace=workspace, mode=mode, stage=True))

    def edit(workspace: Path, mode: str) -> None:
        with site.client.sandbox(workspace=workspace, mode=mode, stage=True) as box:
            box.write_file("new", "text\n")
            if b"+text" not in box.diff():
                raise RuntimeError("cannot time a diff that misses the edit")

    with tempfile.TemporaryDirectory(prefix="sandboxd-bench-", dir=site.workspace.parent) as empty:
        site.host("git", "init", "-q", empty)
        for name, work, mode in (
            ("staged run", start, "workspace-write"),
            ("untrusted run", start, "untrusted"),
            ("edit and diff", edit, "untrusted"),
        ):
            yield Comparison(
                f"{name}, {FOLDERS * FILES:,} files",
                partial(work, site.workspace, mode),
                "an empty tree",
                partial(work, Path(empty), mode),
                target=1.5,
                rounds=30,
                pause=0.1,
            )
