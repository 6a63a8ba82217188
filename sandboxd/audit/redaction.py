"""Takes secrets out of a command's arguments: those that the daemon knows, and those with a well-known shape.

A value ends where a shell would end it, so that calling something a token hides no command behind it.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from sandboxd.policy.environment import looks_secret
from sandboxd.policy.load import Policy, builtin_data

REDACTED = b"<redacted>"
MAX_FOUND = 10_000
MIN_KNOWN, MAX_KNOWN = 8, 256  # the shortest value that is looked for, and the most variables' values of each kind

# These match text in lower case, with a NUL between two arguments. In each, the last group that matched is the secret.
# No group is possessive: Python 3.11.2 keeps the text of such a group's last, failed repeat.
_BARE = rb"""[^\s\0"'`$;&|<>()\\]"""
_OPENS = rb"(?![\s;&|])"  # or the quote more likely closes a text, as in: grep 'token=' file; echo 'done'
_VALUE = rb"""(?:'%s([^'\0\n]{1,512}+)'|\\?"%s([^"\0\n`$\\]{1,512}+)\\?"|(%s++))""" % (_OPENS, _OPENS, _BARE)
_NAME = (
    rb"(?:token|secret|passw(?:or)?d|passphrase|credentials?|signature|_auth|(?:store|key)pass"
    rb"|(?:api|access|account|secret|private)[_-]?key(?:_base)?)"
)
_NAME_PARTS = (b"token", b"secret", b"pass", b"credential", b"signature", b"key", b"_auth")
_OPTION = rb"(?:--?(?!-|(?:no|ask|with|show)-)[\w-]{0,32}?%s|--?pass|--oauth2-bearer)" % _NAME
_SETTING = rb"(?:aws_secret_access_key|aws_session_token|_authtoken)"  # as `aws` and `npm config` take them
_SHAPES = [
    (triggers, re.compile(pattern))
    for triggers, pattern in [
        ((b"bearer",), rb"bearer +(%s{8,}+)" % _BARE),
        (
            (b"authorization",),
            rb"""authorization\\?["']?[:=] *+\\?["']?(?:[a-z]{1,16} ++|(?![a-z]{1,16} ))(%s++)""" % _BARE,
        ),
        ((b"cookie:",), rb"cookie: *+(%s++(?:; *+%s+=%s*+)*)" % (_BARE, rb"[\w-]", _BARE)),
        (_NAME_PARTS, _NAME + rb"""\\?["']?(?:=| = (?=\\?["'])|:(?!:) *+)""" + _VALUE),
        # An argument that is one assignment, and no shell's script, is a value to its end.
        (_NAME_PARTS, rb"\0(?<!-c\0)(?<!-[a-z]c\0)[\w.-]{0,64}?%s=([^\s\0]++)(?![^\0])" % _NAME),
        (
            (*_NAME_PARTS, b"bearer"),
            rb"(?:[\0 ]%s|%s)(?:\0(?!-)([^\0]++)| ++(?!-)%s)" % (_OPTION, _SETTING, _VALUE),
        ),
        ((b"key=", b"sig="), rb"[?&](?:key|sig)=(%s++)" % _BARE),
        (
            (b"@",),
            rb"://(?:[^\s\0/:@]{0,256}+:([^\s\0/@]{1,1024}+(?:@[\w!*+.-]*+){0,8})|([^\s\0/:@]{20,1024}+))@",
        ),
        (
            (b"curl",),  # to rsync, git and docker, -u is something else
            rb"""[\0 ](?:-[a-z]{0,5}?u[\0 ]?|--(?:proxy-)?user[\0 =])["']?[^\s\0:/]{1,256}+:(?!\d+[\0 ]|/)(%s++)"""
            % _BARE,
        ),
        ((b"private key-----",), rb"private key-----((?:[a-z0-9+/=\n]|\\n){16,})"),
    ]
]
_VARIABLE = re.compile(rb"_(?:KEY|PASS|PWD|PAT)=" + _VALUE)  # in lower case, these are seldom secrets
_LONG_WORD = re.compile(rb"[\w-]{20,}+(?:\.[\w-]{16,}+)*")
_RANDOM = re.compile(rb"[A-Z0-9]")


@functools.cache
def _token() -> re.Pattern[bytes]:
    prefixes = "|".join(builtin_data("_http.toml")["prefixes"])
    return re.compile(rf"(?<![A-Za-z0-9])(?:(?:{prefixes})[\w.-]{{16,}}+|A[KS]IA[A-Z0-9]{{16}}(?![A-Z0-9]))".encode())


class Redactor:
    def __init__(self) -> None:
        self._credentials: set[bytes] = set()
        # Each has the oldest first. They are apart so that no number of calls displaces the sandbox's own.
        self._of_sandbox: dict[bytes, None] = {}
        self._of_calls: dict[bytes, None] = {}

    def learn(self, secrets: Iterable[str]) -> None:
        """Credentials' secrets, which are never forgotten."""
        self._credentials.update(os.fsencode(secret) for secret in secrets if len(secret) >= MIN_KNOWN)

    def forget_variables(self) -> None:
        self._of_sandbox.clear()

    def learn_variables(self, policy: Policy, variables: Mapping[str, str], per_call: bool = False) -> None:
        """A path, or a text with spaces, is more likely a setting with a telling name. So is GOPRIVATE."""
        settings = policy.builtin.settings_names
        named = (value for name, value in variables.items() if looks_secret(policy, name) and name not in settings)
        known = self._of_calls if per_call else self._of_sandbox
        for value in named:
            if len(value) >= MIN_KNOWN and not value.startswith(("/", "unix:")) and len(value.split()) == 1:
                known.pop(secret := os.fsencode(value), None)
                known[secret] = None
                if len(known) > MAX_KNOWN:
                    del known[next(iter(known))]

    def redact(self, arguments: bytes) -> bytes:
        """There is a NUL between two of them."""
        parts, at = [], 0
        if len(spans := sorted(itertools.islice(self._spans(arguments), MAX_FOUND))) == MAX_FOUND:
            return arguments[: arguments.find(b"\0") + 1] + REDACTED  # finding all would hold up the daemon
        for start, end in spans:
            if start >= at:
                parts += [arguments[at:start], REDACTED]
            at = max(at, end)
        return b"".join([*parts, arguments[at:]])

    def _spans(self, text: bytes) -> Iterator[tuple[int, int]]:
        for secret in self._credentials.union(self._of_sandbox, self._of_calls):
            if secret in text:
                yield from (found.span() for found in re.finditer(re.escape(secret), text))
        lowered = text.lower()
        for triggers, shape in _SHAPES:
            if any(map(lowered.__contains__, triggers)):  # far quicker than the pattern, and each exec comes this way
                yield from (found.span(found.lastindex or 0) for found in shape.finditer(lowered))
        yield from (found.span(found.lastindex or 0) for found in _VARIABLE.finditer(text))
        for word in _LONG_WORD.finditer(text):
            tokens = _token().finditer(text, max(word.start() - 5, 0), word.end())
            yield from (found.span() for found in tokens if _RANDOM.search(found[0]))
