"""What one sandbox writes to the audit log. It never includes a variable's value, a file's content or output."""

import contextlib
import hashlib
import itertools
import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sandboxd.audit.activity import PATHS_IN_A_RECORD, ActivityRecorder
from sandboxd.audit.budget import Allowance, Budget
from sandboxd.audit.log import AuditLog
from sandboxd.audit.records import account
from sandboxd.audit.redaction import Redactor
from sandboxd.network.http.request import Request
from sandboxd.policy import digest, environment
from sandboxd.policy.load import Layer, Policy
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import SetupError
from sandboxd_api.types import Denial

MAX_ARGUMENT_BYTES = 1 << 20  # of one command; of a longer one, the start and a hash of the whole are recorded
MAX_PATH_CHARACTERS = 2048  # of a request
# What commands can cause. A record takes about 330 bytes. Each kind of denial has its own, so that none hides another.
CONNECTIONS = Allowance(at_once=4 << 20, per_second=4 << 10)
REQUESTS = Allowance(at_once=8 << 20, per_second=4 << 10)
DENIALS = Allowance(at_once=1 << 20, per_second=1 << 10)
_LOST_BYTES = 330  # charged for a record that could not be written: it leaves a line in the daemon's own log
_OTHERS = "past the sandbox's audit budget, denials of new targets are only counted"


class Claims(NamedTuple):
    """What a caller says of itself. Nothing checks it."""

    client: str = ""
    labels: Mapping[str, str] = {}


class _Connection(NamedTuple):
    command: int | None
    direction: str
    target: str
    addresses: tuple[str, ...]


class _Refusal(NamedTuple):
    command: int | None
    kind: str
    target: str
    rule: str
    observed: bool


class AuditRecorder:
    def __init__(self, log: AuditLog, sandbox: str, caller: str | None) -> None:
        self._log, self._sandbox, self._caller = log, sandbox, caller
        self._policy: Policy | None = None
        self.redactor = Redactor()
        self.activity = ActivityRecorder(self._record_past, self.redactor)
        self._commands = itertools.count(1)
        self._connections = Budget(CONNECTIONS, self._write_connection)
        self._requests = Budget(REQUESTS, self._write_request)
        self._unrecorded: tuple[Request, int] | None = None
        self._denials: dict[str, Budget[_Refusal]] = defaultdict(lambda: Budget(DENIALS, self._write_denial))
        self._opening: dict[str, Any] | None = None
        """The first record, until it is written. A spare that is never used leaves none."""

    def describe(self, resolved: ResolvedPolicy, ceilings: Sequence[Policy], backend: str, observes: bool) -> None:
        policy, network = resolved.policy, resolved.network
        self.redactor.forget_variables()  # a spare may have been built for others
        self._learn_secrets(resolved)
        self._opening = {
            "sandbox": self._sandbox,
            "caller": self._caller,
            "user": account(),
            "host": socket.gethostname(),
            "workspace": resolved.places.workspace,
            "mode": policy.mode,
            "digest": digest.digest(policy),
            "ceilings": list(map(digest.digest, ceilings)),
            "files": [layer.origin for layer in policy.layers if layer.is_file],
            "policy": digest.settings(policy),
            "effective": {
                "paths": {r.path: r.access.value for r in resolved.rules if r.basis in ("mode", "entry")},
                "backend": backend,
                "observer": observes,
                "stage": resolved.stage,
                "network": network.mode,
                "allow": list(map(str, network.allow)),
                "deny": list(map(str, network.deny)),
                "private": list(map(str, network.private)),
                "host_ports": list(network.host_ports),
                "http": {str(host): list(map(str, allowed)) for host, allowed in network.http.items()},
                "credentials": {name: list(map(str, each.hosts)) for name, each in network.credentials.items()},
                "sockets": resolved.sockets,
                "devices": list(resolved.devices),
                "protect": list(resolved.added_names.origins),
                "env": sorted(resolved.environment),
                "env_deny": list(resolved.denied_variables),
                "limits": {key: value for key, value in resolved.limits if value},
            },
        }

    def announce(self, claims: Claims) -> None:
        if self._opening:
            self._log.record_or_refuse("sandbox", **self._opening, client=claims.client, labels=dict(claims.labels))
            self._opening = None

    def granted(self, resolved: ResolvedPolicy, layers: Sequence[Layer]) -> None:
        """`digest` is the whole policy's from now on."""
        added = digest.merged(layers)
        self._learn_secrets(resolved)
        self._log.record_or_refuse("grant", sandbox=self._sandbox, grant=added, digest=digest.digest(resolved.policy))

    def command(self, argv: Sequence[bytes], cwd: bytes, env: Mapping[bytes, bytes]) -> int:
        """Returns the command's number within the sandbox."""
        number, whole = next(self._commands), b"\0".join(argv)
        cut = {"argv_sha256": hashlib.sha256(whole).hexdigest()} if len(whole) > MAX_ARGUMENT_BYTES else {}
        if env and self._policy:
            variables = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            self.redactor.learn_variables(self._policy, variables, per_call=True)
        words = os.fsdecode(self.redactor.redact(whole[:MAX_ARGUMENT_BYTES])).split("\0")
        names = [os.fsdecode(name[:256]) for name in env]
        self._log.record_or_refuse(
            "command", sandbox=self._sandbox, command=number, argv=words, cwd=os.fsdecode(cwd[:4096]), env=names, **cut
        )
        return number

    def typing(self, command: int, size: int) -> None:
        self._log.record_or_refuse("input", sandbox=self._sandbox, command=command, bytes=size)

    def ending(self, command: int, ending: str, exit_code: int) -> None:
        self.activity.flush()
        self._log.record_best_effort(
            "ending", sandbox=self._sandbox, command=command, ending=ending, exit_code=exit_code
        )

    def opening_file(self, path: bytes, writes: bool) -> None:
        self._log.record_or_refuse("write" if writes else "read", sandbox=self._sandbox, path=os.fsdecode(path[:4096]))

    def applying(self, paths: list[str]) -> None:
        for at in range(0, len(paths) or 1, PATHS_IN_A_RECORD):
            self._log.record_or_refuse("apply", sandbox=self._sandbox, paths=paths[at : at + PATHS_IN_A_RECORD])

    def connecting(self, direction: str, target: str, addresses: list[str], command: int | None = None) -> bool:
        """Returns whether the connection may be made. Past the budget, one that is new could not be recorded."""
        event = _Connection(None, direction, target, tuple(sorted(addresses)))
        if not self._connections.is_ample():  # with no command, or each command's would be new
            return self._connections.admit(event)
        self._connections.spend(self._write_connection(event._replace(command=command), 0))
        self._connections.know(event)
        return True

    def connected(self, command: int | None, target: str, address: str) -> None:
        """For one that the daemon does not carry, and so cannot stop."""
        with contextlib.suppress(SetupError):
            if self.connecting("out", target, [address], command):
                return
        self._connections.count(_Connection(None, "out", "", ()))

    def may_request(self, request: Request) -> bool:
        """Past the budget, one that is new could not be recorded. Nor could any, while the log refuses the last."""
        if self._unrecorded:
            self._write_request(self._unrecorded, 0)
        return not self._unrecorded and self._requests.has_room(lambda known: known[0] == _cut(request))

    def conceal(self, secrets: Iterable[str]) -> None:
        self.redactor.learn(secrets)

    def requested(self, request: Request, status: int) -> None:
        if not self._requests.admit(event := (_cut(request), status)):
            self._requests.count(event)

    def denial(self, denial: Denial, command: int | None = None) -> None:
        budget = self._denials["held" if denial.held else denial.kind]
        if not budget.admit(_Refusal(command, denial.kind, denial.target, denial.rule, denial.observed)):
            budget.count(_Refusal(None, denial.kind, "", _OTHERS, denial.observed))

    def closed(self, reason: str | None) -> None:
        self.activity.close()
        self._connections.close()
        self._requests.close()
        for budget in self._denials.values():
            budget.close()
        if not self._opening:
            self._log.record_best_effort("closed", sandbox=self._sandbox, reason=reason, skipped=0)

    def _learn_secrets(self, resolved: ResolvedPolicy) -> None:
        self._policy = policy = resolved.policy
        self.redactor.learn_variables(policy, {**resolved.places.environment, **environment.fixed(policy)})

    def _record_past(self, event: str, **fields: Any) -> int:
        return self._log.record_best_effort(event, sandbox=self._sandbox, **fields) or _LOST_BYTES

    def _write_connection(self, connection: _Connection, repeats: int) -> int:
        return self._log.record_or_refuse("connection", sandbox=self._sandbox, **connection._asdict(), repeats=repeats)

    def _write_request(self, event: tuple[Request, int], repeats: int) -> int:
        fields = event[0]._asdict() | {"status": event[1], "repeats": repeats}
        size = self._log.record_best_effort("request", sandbox=self._sandbox, **fields)
        self._unrecorded = None if size else event
        return size or _LOST_BYTES

    def _write_denial(self, refusal: _Refusal, repeats: int) -> int:
        """`skipped` is for the readers that know no `repeats`."""
        fields = refusal._asdict() | {"skipped": repeats, "repeats": repeats}
        return self._record_past("denial", **fields)


def _cut(request: Request) -> Request:
    return request._replace(path=request.path[:MAX_PATH_CHARACTERS])
