"""Checks the audit log's chain."""

from dataclasses import dataclass, field

from sandboxd.audit import records
from sandboxd.audit.records import Line, Record

MAX_PROBLEMS = 100


@dataclass
class Outcome:
    head: str
    """The last record's hash. Kept elsewhere, it shows later that nothing up to here was cut or rewritten."""
    records: int = 0
    problems: list[str] = field(default_factory=list)
    torn: list[str] = field(default_factory=list)
    """The lines that a crash cut short. They are no fault."""

    @property
    def is_empty(self) -> bool:
        return not (self.records or self.problems or self.torn)


def verify(folder: str, head: str | None = None, start: str | None = None) -> Outcome:
    """`head` is a hash that must be in the chain. `start` is the last hash of the files that were archived."""
    outcome = Outcome(head=start or records.FIRST_PREV)
    found_head = head in (None, outcome.head)
    unreadable: Line | None = None
    for line in records.lines(folder):
        if not line.data.strip():
            continue
        record = records.parse(line.data)
        if unreadable:
            _judge(outcome, unreadable, _vouches(record, unreadable))
        unreadable = None if record else line
        if record:
            if problem := _problem(line, record, outcome.head):
                outcome.problems.append(f"{line}: {problem}")
            outcome.records, outcome.head = outcome.records + 1, record["hash"]
            found_head |= record["hash"] == head
        if len(outcome.problems) >= MAX_PROBLEMS:
            return outcome
    if unreadable:
        _judge(outcome, unreadable, not unreadable.data.endswith(b"\n"))
    if not found_head:
        outcome.problems.append(f"no record has the hash {head}: the log's end was cut off, or the log was rewritten")
    return outcome


def _problem(line: Line, record: Record, prev: str) -> str | None:
    if not records.is_intact(line.data):
        return "this record was edited"
    if record["version"] != records.VERSION:
        return f"this record has version {record['version']}, which needs a newer sandboxd"
    if record["prev"] != prev:
        return "the record before this one was removed, moved or replaced"
    return None


def _vouches(record: Record | None, line: Line) -> bool:
    return bool(
        record and record["event"] == "torn" and record.get("sha256") == records.sha256(line.data.rstrip(b"\r\n"))
    )


def _judge(outcome: Outcome, line: Line, torn: bool) -> None:
    if torn:
        outcome.torn.append(str(line))
    else:
        outcome.problems.append(f"{line}: this line is no record")
