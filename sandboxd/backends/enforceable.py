"""The rules that Bubblewrap cannot enforce on any machine. A launch and `policy check` both ask here."""

from collections.abc import Iterator
from typing import NamedTuple

from sandboxd.policy.resolve import Resolved
from sandboxd.policy.rules import Access


class Refusal(NamedTuple):
    reason: str
    fix: str
    origin: str
    key: str
    entry: str | None = None


def refusals(resolved: Resolved) -> Iterator[Refusal]:
    if resolved.network.deny and not resolved.own_network:
        yield Refusal(
            "cannot enforce network.deny on an open network, which is the host's own",
            'Use network.mode = "allowlist" with allow = ["*"]',
            next(iter(resolved.network.deny.values())),
            "network.deny",
        )
    if resolved.limits.tmp and not resolved.confined:
        yield Refusal(
            "cannot enforce limits.tmp: full-access uses the host's own /tmp",
            "Remove that limit",
            resolved.policy.origin_of(lambda content: content.limits.tmp),
            "limits.tmp",
        )
    root = resolved.rules.decide("/")
    if root.basis != "mode" and root.access is not (Access.READ if resolved.confined else Access.WRITE):
        yield Refusal(
            f"cannot enforce {root}: only the mode decides on / itself",
            "Name the folders below it",
            root.origin,
            f"filesystem.{root.access.value}",
            root.text,
        )
