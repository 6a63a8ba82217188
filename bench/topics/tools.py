"""What a tool call costs."""

import asyncio
from collections.abc import Iterator

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
from swerex.runtime.local import LocalRuntime

from bench import peers
from bench.measure import Comparison
from bench.site import Site

STATE = 'mkdir -p sub; cd sub; export NAME=state; show() { echo "$NAME in ${PWD##*/}"; }'


def comparisons(site: Site) -> Iterator[Comparison]:
    (site.workspace / "small.py").write_text("print('a line of a small file')\n" * 100)
    with site.client.sandbox(workspace=site.workspace) as box, asyncio.Runner() as loop:
        rex = LocalRuntime()  # in this process, with no sandbox and no server: its fastest form
        loop.run(rex.create_session(CreateBashSessionRequest()))

        def ours(command: str) -> str:
            return box.call("bash", {"command": command}).text

        def theirs(command: str) -> str:
            return loop.run(rex.run_in_session(BashAction(command=command, timeout=30))).output

        try:
            ours(STATE)
            theirs(f"cd '{site.workspace}'; {STATE}")
            yield Comparison(
                "bash tool, with carried state",
                lambda: expect("state in sub", ours("show")),
                "SWE-ReX run_in_session",
                lambda: expect("state in sub", theirs("show")),
                target=0.1,
                rounds=60,
            )
        finally:
            loop.run(rex.close())
        yield Comparison(
            "read tool, 100 lines",
            lambda: expect("100\tprint", box.call("read", {"path": "small.py"}).text),
            "bare bwrap",
            peers.bwrap(site),
            target=0.3,
            rounds=300,
        )


def expect(wanted: str, text: str) -> None:
    if wanted not in text:
        raise RuntimeError(f"cannot time a call that fails: {text!r}")
