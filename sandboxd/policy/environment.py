"""Decides which of the caller's variables a sandbox gets."""

import fnmatch
import functools
import re
from collections.abc import Mapping

from sandboxd.policy.load import Policy

_URL_WITH_USER = re.compile(r"://[^/\s@]{1,4096}@|^[^/\s@:]+:[^/\s@]+@")  # a proxy's may have no scheme


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def looks_secret(policy: Policy, name: str, value: str = "") -> bool:
    return bool(_any_of(tuple(policy.builtin.secret_names)).match(name.upper()) or _URL_WITH_USER.search(value))


def passed(policy: Policy, caller: Mapping[str, str], open_network: bool) -> dict[str, str]:
    """The caller's variables that `env.pass` lets through."""
    patterns = [pattern for _, pattern in policy.all(lambda content: content.env.pass_)]
    exact = {pattern for pattern in patterns if not is_glob(pattern)}
    proxies = policy.builtin.proxy_names
    globs = _any_of((*filter(is_glob, patterns), *proxies))
    return {
        name: value
        for name, value in caller.items()
        if name in exact or (globs.match(name) and not looks_secret(policy, name, value))
        if open_network or name not in proxies
    }


def fixed(policy: Policy) -> dict[str, str]:
    """What `env.set` adds."""
    return {name: value for layer in policy.layers for name, value in layer.content.env.set.items()}


@functools.lru_cache(64)
def _any_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
