"""`serve`, `start`, `status`, `stop` and `doctor`."""

import argparse
import json
from typing import Any

from sandboxd_client import Client, SandboxdError
from sandboxd_client._daemon import Daemon
from sandboxd_client._text import printable
from sandboxd_client._v1 import sandbox_pb2 as pb


def serve(arguments: argparse.Namespace) -> int:
    from sandboxd.server import daemon

    daemon.serve(arguments.listen, arguments.ceiling, arguments.on_demand)
    return 0


def start(arguments: argparse.Namespace) -> int:
    daemon = Daemon()
    _report(arguments, _describe(daemon, daemon.ensure()), daemon.address)
    return 0


def status(arguments: argparse.Namespace) -> int:
    daemon = Daemon()
    facts = _describe(daemon, daemon.status())
    lines = [f"{name}: {value}" for name, value in facts.items() if name not in ("running", "ceilings") and value != ""]
    lines += [f"ceiling: {path} {digest}" for path, digest in facts.get("ceilings", {}).items()] or ["ceiling: none"]
    text = "\n".join(map(printable, lines))
    _report(arguments, facts, f"running\n{text}" if facts["running"] else "not running")
    return 0 if facts["running"] else 1


def stop(arguments: argparse.Namespace) -> int:
    daemon = Daemon()
    stopped = daemon.is_listening() and daemon.stop()
    _report(arguments, {"running": False, "stopped": stopped}, "stopped" if stopped else "not running")
    return 0


def doctor(arguments: argparse.Namespace) -> int:
    try:
        with Client() as client, client._calling() as stub:
            checks = list(stub.Diagnose(pb.DiagnoseRequest()).checks)
    except SandboxdError as error:
        checks = [pb.Check(name="daemon", ok=False, detail=printable(str(error)))]
    ok = all(check.ok for check in checks)
    facts = {"ok": ok, "checks": [{"name": c.name, "ok": c.ok, "detail": c.detail} for c in checks]}
    _report(
        arguments, facts, "\n".join(f"{'ok' if c.ok else 'FAIL':5} {c.name:16} {printable(c.detail)}" for c in checks)
    )
    return 0 if ok else 1


def _describe(daemon: Daemon, status: pb.GetStatusResponse | None) -> dict[str, Any]:
    facts = {field.name: getattr(status, field.name) for field in status.DESCRIPTOR.fields} if status else {}
    facts |= {"ceilings": dict(status.ceilings)} if status else {}
    return {"running": bool(status), "address": daemon.address, **facts}


def _report(arguments: argparse.Namespace, facts: dict[str, Any], text: str) -> None:
    print(json.dumps(facts) if arguments.json else text)
