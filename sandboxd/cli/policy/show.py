"""`sandboxd policy list`, `show` and `schema`."""

import argparse
import json
from typing import Any

from sandboxd.cli.policy import subject
from sandboxd.policy import load
from sandboxd.policy.digest import digest
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import Resolved
from sandboxd.policy.schema import PolicyFile
from sandboxd_client._text import printable


def list_modes(arguments: argparse.Namespace) -> int:
    policies = [load.load([load.mode_layer(name)]) for name in load.modes()]
    rows = [
        {"name": p.mode, "description": p.last(lambda c: c.description or None), "digest": digest(p)} for p in policies
    ]
    print(
        json.dumps(rows) if arguments.format == "json" else "\n".join(f"{r['name']:17}{r['description']}" for r in rows)
    )
    return 0


def schema(_: argparse.Namespace) -> int:
    print(
        json.dumps(
            {"$schema": "https://json-schema.org/draft/2020-12/schema"} | PolicyFile.model_json_schema(), indent=2
        )
    )
    return 0


def show(arguments: argparse.Namespace) -> int:
    facts = effective(*subject.resolved(arguments.policy, arguments))
    if arguments.format == "json":
        print(json.dumps(facts))
        return 0
    lines = [f"{key}: {facts[key]}" for key in ("mode", "workspace", "digest")]
    lines += ["", "paths (the deepest one decides)"]
    lines += [f"  {r['access']:6}{r['path']}  [{r['origin']}: {r['reason']}]" for r in facts["paths"]]
    lines += [""] + [f"{r['key']} = {json.dumps(r['value'])}  [{r['origin']}]" for r in facts["settings"]]
    print("\n".join(map(printable, lines)))
    return 0


def effective(resolved: Resolved, protection: Protection) -> dict[str, Any]:
    """Every rule with its origin. Variables are named, and their values left out."""
    policy, network = resolved.policy, resolved.network
    settings: list[tuple[str, object, str]] = [("network.mode", network.mode, network.origin)]
    for key in ("allow", "deny", "private", "host_ports"):
        settings += [(f"network.{key}", str(entry), origin) for entry, origin in getattr(network, key).items()]
    settings += [("network.publish", f"{outer}:{inner}", origin) for (outer, inner), origin in network.publish.items()]
    settings += [
        ("network.unix_sockets", text, layer.origin) for layer, text in policy.all(lambda c: c.network.unix_sockets)
    ]
    settings += [("filesystem.hide", text, layer.origin) for layer, text in policy.all(lambda c: c.filesystem.hide)]
    for layer in policy.layers:
        lists = {"env.pass": layer.content.env.pass_, "env.set": list(layer.content.env.set)}
        settings += [(key, names, layer.origin) for key, names in lists.items() if names]
    scalars = {
        ("network", "ssh_agent"): policy.last(lambda content: content.network.ssh_agent) or False,
        ("filesystem", "git"): "read-only" if resolved.git_read_only else "commit",
        ("filesystem", "caches"): "workspace" if resolved.keeps_caches else "sandbox",
        **{("limits", key): value for key, value in resolved.limits if value},
    }
    for (table, key), value in scalars.items():
        setters = [(getattr(getattr(layer.content, table), key), layer.origin) for layer in policy.layers]
        chosen, origin = next((pair for pair in reversed(setters) if pair[0] is not None), (None, "the default"))
        narrowed = chosen != value and (chosen is not None or value not in (False, "commit", "workspace"))
        settings.append((f"{table}.{key}", value, "a ceiling" if narrowed else origin))
    return {
        "mode": policy.mode,
        "workspace": resolved.places.workspace,
        "digest": digest(policy),
        "paths": [
            {"path": r.path, "access": r.access.value, "basis": r.basis, "origin": r.origin, "reason": r.text}
            for r in protection.rules
        ],
        "settings": [{"key": key, "value": value, "origin": origin} for key, value, origin in settings],
    }
