"""Reads policy files and puts their layers in order."""

import functools
import json
import os
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple, TypeVar

from sandboxd.hostfs.snapshot import error_for, read_regular
from sandboxd.policy import schema
from sandboxd.policy.schema import Mode, PolicyFile
from sandboxd_api.errors import PolicyError, PolicyLimitError

MAX_FILE_BYTES = 1 << 20
MAX_LAYERS = 64  # with everything that they extend
DEFAULT_MODE: Mode = "workspace-write"
BUILTIN_FOLDER = str(resources.files("sandboxd.policies"))
REQUEST = "the request"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Builtin:
    """The lists that only built-in files hold. Each dict maps a path to its reason."""

    secret_names: list[str] = field(default_factory=list)
    proxy_names: list[str] = field(default_factory=list)
    settings_names: list[str] = field(default_factory=list)
    beside_bin: list[str] = field(default_factory=list)
    temp: list[str] = field(default_factory=list)
    ssh_agent: list[str] = field(default_factory=list)
    gpg_agent: list[str] = field(default_factory=list)
    public_names: list[str] = field(default_factory=list)
    public_folders: list[str] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    installs: list[str] = field(default_factory=list)
    toolchains: list[str] = field(default_factory=list)
    into_images: list[str] = field(default_factory=list)
    cache_variables: dict[str, str] = field(default_factory=dict)
    caches: dict[str, str] = field(default_factory=dict)
    credentials: dict[str, str] = field(default_factory=dict)
    protected: dict[str, str] = field(default_factory=dict)
    git: dict[str, str] = field(default_factory=dict)
    git_programs: dict[str, str] = field(default_factory=dict)


class Layer(NamedTuple):
    origin: str
    """A mode's name, a file's path, or REQUEST."""
    content: PolicyFile
    builtin: bool = False

    @property
    def is_file(self) -> bool:
        return self.origin.startswith("/")


@dataclass(frozen=True)
class Policy:
    """A policy's layers, earliest first, before any path is looked up."""

    mode: Mode
    layers: tuple[Layer, ...]
    builtin: Builtin

    @functools.cached_property
    def backend(self) -> str:
        return self.last(lambda content: content.backend) or "auto"

    @functools.cached_property
    def image(self) -> str | None:
        return self.last(lambda content: content.image) if self.backend == "docker" else None

    def last(self, get: Callable[[PolicyFile], _T | None]) -> _T | None:
        """A scalar's final value."""
        return next((value for layer in reversed(self.layers) if (value := get(layer.content)) is not None), None)

    def origin_of(self, get: Callable[[PolicyFile], object]) -> str:
        """The file that gave a scalar its final value, or else the mode."""
        setter = next((layer for layer in reversed(self.layers) if get(layer.content) is not None), None)
        return setter.origin if setter and setter.is_file else self.mode

    def all(self, get: Callable[[PolicyFile], list[_T]]) -> Iterator[tuple[Layer, _T]]:
        """A list's entries, each with its layer."""
        return ((layer, entry) for layer in self.layers for entry in get(layer.content))


def modes() -> list[str]:
    names = sorted(os.listdir(BUILTIN_FOLDER))
    return [name.removesuffix(".toml") for name in names if name.endswith(".toml") and not name.startswith("_")]


@functools.cache
def builtin_data(name: str) -> dict[str, Any]:
    """The content of a built-in file."""
    with open(os.path.join(BUILTIN_FOLDER, name), "rb") as file:
        return tomllib.load(file)


def mode_layer(name: str) -> Layer:
    return Layer(REQUEST, schema.validate({"version": 1, "mode": name}, REQUEST))


def json_layer(text: str, origin: str = REQUEST) -> Layer:
    """`origin` is the file that the caller read it from, if there is one."""
    if len(text) > MAX_FILE_BYTES:
        raise PolicyLimitError(f"cannot use {REQUEST}: its policy is larger than {MAX_FILE_BYTES:,} bytes")
    try:
        data = json.loads(text, object_pairs_hook=_each_key_once)
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"cannot use {REQUEST}: its policy is not JSON: {error}") from None
    return Layer(origin, schema.validate({"version": 1} | data if isinstance(data, dict) else data, origin))


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's usual way, where the last wins, would drop a rule silently."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise PolicyError(f"cannot use {REQUEST}: its policy has the key {key[:100]!r} twice")
        table[key] = value
    return table


def file_layer(path: str) -> Layer:
    return toml_layer(path, file_bytes(path))


def file_bytes(path: str) -> bytes:
    try:
        return read_regular(path, MAX_FILE_BYTES)
    except OSError as error:
        raise error_for(error, PolicyError)(f"cannot read the policy {path}: {error.strerror}") from None


def toml_layer(path: str, content: bytes) -> Layer:
    try:
        data = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise PolicyError(f"cannot read the policy {path}: it is not UTF-8 text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"cannot read the policy {path}: it is not valid TOML: {error}") from None
    return Layer(path, schema.validate(data, path))


def load(
    requested: Sequence[Layer],
    default: Mode = DEFAULT_MODE,
    is_ceiling: bool = False,
    read: Callable[[str], Layer] = file_layer,
) -> Policy:
    """Adds what each layer extends, which `read` gives, and the final mode's own file."""
    layers: list[Layer] = []
    for layer in requested:
        _extend(layer, layers, (), set(), read)
    mode = next((layer.content.mode for layer in reversed(layers) if layer.content.mode), default)
    for layer in layers:
        if layer.content.workspaces and not is_ceiling:
            raise PolicyError(f"cannot use {layer.origin}: only a ceiling may have workspaces")
    chosen = max((at for at, layer in enumerate(layers) if layer.content.mode == "read-only"), default=0)
    layers[:chosen] = map(_without_writes, layers[:chosen])
    base, builtin = _mode_file(mode)
    _check_image(policy := Policy(mode, (*base, *layers), builtin), is_ceiling)
    return policy


def _extend(
    layer: Layer, layers: list[Layer], chain: tuple[str, ...], done: set[str], read: Callable[[str], Layer]
) -> None:
    if len(layers) + len(chain) >= MAX_LAYERS:
        raise PolicyLimitError(f"cannot use {layer.origin}: a policy may have at most {MAX_LAYERS} layers")
    if layer.is_file:
        chain = (*chain, os.path.realpath(layer.origin))
    for name in layer.content.extends:
        path = os.path.expanduser(name)
        if not layer.is_file and not os.path.isabs(path):
            raise PolicyError(
                f"cannot use {layer.origin}: extends {name!r} has no file to start from. Make it absolute"
            )
        path = os.path.join(os.path.dirname(chain[-1]), path) if chain else path
        real = os.path.realpath(path)
        if real in chain:
            raise PolicyError(f"cannot use {layer.origin}: extends forms a cycle: {' -> '.join((*chain, real))}")
        if real not in done:  # a file that two others extend counts once, at its earliest place
            done.add(real)
            tidy = os.path.normpath(path)
            _extend(read(tidy if os.path.realpath(tidy) == real else path), layers, chain, done, read)
    layers.append(layer)


def _without_writes(layer: Layer) -> Layer:
    filesystem = layer.content.filesystem.model_copy(update={"write": []})
    return layer._replace(content=layer.content.model_copy(update={"filesystem": filesystem}))


def _check_image(policy: Policy, is_ceiling: bool) -> None:
    if policy.backend == "docker" and not policy.image:
        origin = policy.origin_of(lambda content: content.backend)
        raise PolicyError(f'cannot use {origin}: backend = "docker" needs an image. Add image = "NAME"')
    if policy.backend == "docker" and policy.mode == "full-access" and not is_ceiling:
        origin = policy.origin_of(lambda content: content.backend)
        raise PolicyError(f"cannot use {origin}: a container cannot have full-access. Choose another mode or back end")
    if policy.backend == "auto" and any(layer.content.image for layer in policy.layers):
        origin = policy.origin_of(lambda content: content.image)
        raise PolicyError(f'cannot use {origin}: image needs backend = "docker", which is never picked unasked')


@functools.cache
def _mode_file(mode: Mode) -> tuple[tuple[Layer, ...], Builtin]:
    layers: list[Layer] = []
    lists: dict[str, Any] = {}

    def add(name: str) -> None:
        data = dict(builtin_data(name))
        lists.update(data.pop("builtin", {}))
        content = schema.validate(data, name)
        for earlier in content.extends:
            add(earlier)
        layers.append(Layer(mode, content, builtin=True))

    add(f"{mode}.toml")
    return tuple(layers), Builtin(**lists)
