"""What differs for a daemon on another machine: credentials, and sending what it cannot read for itself."""

import json
import os
import stat
import tomllib
import warnings
from collections.abc import Iterator
from typing import Any

import grpc

from sandboxd_client import _wire
from sandboxd_client._errors import DaemonUnavailableError, InvalidRequestError, PolicyError
from sandboxd_client._v1 import sandbox_pb2 as pb
from sandboxd_client._v1.sandbox_pb2_grpc import SandboxServiceStub
from sandboxd_client._version import VERSION

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 60_000),
]
_MAX_LAYERS = 64
_MAX_POLICY_BYTES = 1 << 20


class RemoteDaemon:
    """Has the methods of `Daemon` that clients use."""

    is_remote = True

    def __init__(self, address: str, token: str | None, ca: str | None, cert: str | None, key: str | None) -> None:
        token = (token or os.environ.get("SANDBOXD_TOKEN", "")).strip()
        ca_pem, cert_pem, key_pem = map(_read, (ca, cert, key), ("CA", "CERT", "KEY"))
        if bool(cert_pem) != bool(key_pem):
            raise InvalidRequestError(
                "cannot use a client certificate without its key, or a key without its certificate"
            )
        if not (token.isascii() and token.isprintable()):
            raise InvalidRequestError("cannot use the token: it must be printable ASCII")
        self.address = address
        self._credentials = grpc.ssl_channel_credentials(ca_pem, key_pem, cert_pem)
        if token:
            bearer = grpc.access_token_call_credentials(token)
            self._credentials = grpc.composite_channel_credentials(self._credentials, bearer)

    def channel(self, module: Any = grpc) -> Any:
        return module.secure_channel(self.address, self._credentials, _OPTIONS)

    def is_listening(self) -> bool:
        return True

    def status(self) -> pb.GetStatusResponse:
        with self.channel() as channel:
            try:
                status: pb.GetStatusResponse = SandboxServiceStub(channel).GetStatus(pb.GetStatusRequest(), timeout=30)
            except grpc.RpcError as error:
                if isinstance(failure := _wire.error_from(error), DaemonUnavailableError):
                    raise DaemonUnavailableError(
                        f"cannot reach a daemon at {self.address}. If it runs, check SANDBOXD_TLS_CA, and that any "
                        f"client certificate is valid there: {error.details()}"
                    ) from None
                raise failure from None
        return status

    def ensure(self) -> pb.GetStatusResponse:
        if (status := self.status()).version != VERSION:
            warnings.warn(f"the daemon is sandboxd {status.version}, and this client is {VERSION}", stacklevel=2)
        return status

    def stop(self) -> bool:
        raise InvalidRequestError(f"cannot stop the daemon at {self.address}: only its own machine can")


def _read(path: str | None, variable: str) -> bytes | None:
    if not (path := path or os.environ.get(f"SANDBOXD_TLS_{variable}")):
        return None
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None


def prepare(
    spec: pb.SandboxSpec, options: _wire.SandboxOptions, cwd: _wire.Path | None, remote: bool
) -> "Upload | None":
    """Fits a spec to a daemon that cannot see this machine. Returns what must be sent first, if anything."""
    uploads = bool(options.get("upload") or not options.get("workspace"))
    if remote:
        _make_portable(spec, uploads)
    if not uploads:
        return None
    folder, start = spec.workspace, os.fsencode(cwd or "")
    if folder and os.path.isabs(start):
        start = os.path.relpath(os.path.realpath(start), os.path.realpath(folder))
    spec.workspace, spec.cwd = b"", start
    return Upload(folder)


def _make_portable(spec: pb.SandboxSpec, uploads: bool = False) -> None:
    """Keeps this machine's variables here, and sends policy files by their content."""
    files: set[bytes] = set()
    layers = [
        inlined for layer in spec.policy for inlined in (_inline(layer.file, (), files) if layer.file else [layer])
    ]
    # The daemon cannot tell that these are the policy in use, which no command may change.
    top = os.path.join(os.path.realpath(spec.workspace), b"")
    if uploads and spec.workspace and (inside := sorted(b"./" + f[len(top) :] for f in files if f.startswith(top))):
        layers.insert(0, _wire.policy_layer({"filesystem": {"read": inside}}))
    spec.ClearField("environment")
    spec.ClearField("policy")
    spec.policy.extend(layers)


def _inline(path: bytes, chain: tuple[bytes, ...], done: set[bytes]) -> Iterator[pb.PolicyLayer]:
    real, name = os.path.realpath(path), os.fsdecode(path)
    if real in chain or len(done) > _MAX_LAYERS:
        raise PolicyError(f"cannot use {name}: extends forms a cycle, or has more than {_MAX_LAYERS} layers")
    if real in done:
        return
    done.add(real)
    try:
        with open(path, encoding="utf-8-sig") as file:
            if len(content := file.read(_MAX_POLICY_BYTES + 1)) > _MAX_POLICY_BYTES:
                raise ValueError(f"it is larger than {_MAX_POLICY_BYTES:,} bytes")
        if not isinstance((data := tomllib.loads(content)).get("extends", []), list):
            raise ValueError("extends must be a list")
        earlier = [
            os.path.join(os.path.dirname(real), os.fsencode(os.path.expanduser(e))) for e in data.pop("extends", [])
        ]
        text = json.dumps(data | {"version": data["version"]})
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise PolicyError(f"cannot read the policy {name}: {getattr(error, 'strerror', None) or error}") from None
    except KeyError:
        raise PolicyError(f"cannot use {name}: version is missing. Start it with: version = 1") from None
    for other in earlier:
        yield from _inline(other, (*chain, real), done)
    yield pb.PolicyLayer(json=text)


class Upload:
    """A folder's files as requests. gRPC would hide an error in reading them, so leaving its block raises that."""

    def __init__(self, top: bytes) -> None:
        self._top = top
        self._error: InvalidRequestError | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._error:
            raise self._error from None

    def __iter__(self) -> Iterator[pb.CreateWorkspaceRequest]:
        request, size = pb.CreateWorkspaceRequest(), 0
        try:
            for entry in _entries(self._top) if self._top else ():
                request.entries.append(entry)
                if (size := size + len(entry.data) + len(entry.path) + 256) > _wire.CHUNK_BYTES:
                    yield request
                    request, size = pb.CreateWorkspaceRequest(), 0
        except OSError as error:
            self._error = InvalidRequestError(
                f"cannot upload {os.fsdecode(error.filename or self._top)}: {error.strerror}"
            )
            return
        request.last = True
        yield request


def _entries(top: bytes) -> Iterator[pb.WorkspaceEntry]:
    """Symlinks are sent as they are, and sockets, pipes and devices not at all."""
    folders = [b""]
    for folder in folders:
        for name in os.listdir(os.path.join(top, folder)):
            full = os.path.join(top, path := os.path.join(folder, name))
            found = os.lstat(full)
            if stat.S_ISDIR(found.st_mode):
                folders.append(path)
                yield pb.WorkspaceEntry(path=path, mode=found.st_mode)
            elif stat.S_ISLNK(found.st_mode):
                yield pb.WorkspaceEntry(path=path, mode=found.st_mode, data=os.readlink(full))
            elif stat.S_ISREG(found.st_mode):
                with open(
                    full, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
                ) as file:
                    for at in range(0, found.st_size or 1, _wire.CHUNK_BYTES):
                        data, modified = file.read(_wire.CHUNK_BYTES), found.st_mtime_ns
                        yield pb.WorkspaceEntry(
                            path=path, mode=found.st_mode, data=data, append=at > 0, modified_ns=modified
                        )
