"""`sandboxd policy report`: gathers the facts, and writes them as a page or as JSON."""

import argparse
import json
import sys
from typing import Any

from sandboxd.audit import records
from sandboxd.audit.verify import verify
from sandboxd.cli.audit import log_folder
from sandboxd.cli.policy import page, subject
from sandboxd.cli.policy.show import effective
from sandboxd.review.findings import findings
from sandboxd_client import InvalidRequestError

MAX_DENIALS = 1000  # distinct ones, the most frequent first


def report(arguments: argparse.Namespace) -> int:
    resolved, protection = subject.resolved(arguments.policy, arguments)
    facts = {"policy": arguments.policy, **effective(resolved, protection)}
    facts["findings"] = [finding._asdict() for finding in findings(resolved, protection)]
    facts["audit"] = None if arguments.audit is None else _trail(log_folder(arguments.audit), facts["digest"])
    data = (json.dumps(facts) + "\n" if arguments.format == "json" else page.render(facts)).encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(data)
        return 0
    try:
        with open(arguments.output, "wb") as file:
            file.write(data)
    except OSError as error:
        raise InvalidRequestError(f"cannot write the report {arguments.output}: {error.strerror}") from None
    return 0


def _trail(folder: str, digest: str) -> dict[str, Any]:
    ours: set[str] = set()
    denials: dict[tuple[object, ...], dict[str, Any]] = {}
    for record in records.records(folder):
        if record["event"] == "sandbox" and record.get("digest") == digest:
            ours.add(str(record.get("sandbox")))
        elif record["event"] == "denial":
            row: dict[str, Any] = {key: str(record.get(key)) for key in ("kind", "target", "rule")}
            row |= {"observed": record.get("observed") is True, "this_policy": str(record.get("sandbox")) in ours}
            row = denials.setdefault(tuple(row.values()), row | {"count": 0})
            row |= {"count": row["count"] + 1, "last": record["time"]}
    outcome = verify(folder)
    if outcome.is_empty:
        raise InvalidRequestError(f"cannot report on the audit log in {folder}: it has no records")
    rows = sorted(denials.values(), key=lambda row: (not row["this_policy"], -row["count"]))
    return {
        "records": outcome.records,
        "intact": not outcome.problems,
        "denials": rows[:MAX_DENIALS],
        "left_out": len(rows[MAX_DENIALS:]),
    }
