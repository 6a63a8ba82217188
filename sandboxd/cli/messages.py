"""sandboxd's own messages, which go to stderr."""

import contextlib
import os

from sandboxd_client import Result
from sandboxd_client._explain import explain_denial, explain_ending
from sandboxd_client._text import printable

MAX_SHOWN = 5


def say(text: str, prefix: str = "sandboxd: ") -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{prefix}{printable(text)}\n".encode())


def explain(result: Result) -> None:
    for denial in result.denials[:MAX_SHOWN]:
        what, remedy = explain_denial(denial)
        say(what)
        if remedy:
            say(remedy, prefix=" " * 10)
    if len(result.denials) > MAX_SHOWN:
        say(f"{len(result.denials) - MAX_SHOWN} more denials; --json lists them")
    if ending := explain_ending(result):
        say(ending)
