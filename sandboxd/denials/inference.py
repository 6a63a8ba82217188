"""Infers denials from a command's error messages. A path is blamed on the sandbox only if the policy refuses it."""

import contextlib
import dataclasses
import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sandboxd.denials import known
from sandboxd.hostfs.paths import ancestors, parent, translate, within
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.paths.narrowest import Attempt
from sandboxd.policy.paths.rules import Access, Purpose, Rule
from sandboxd.policy.paths.verdicts import Action, PathVerdict, judge, of_folder_change
from sandboxd.policy.protect import Protection
from sandboxd_api.types import Denial

MAX_LINES = 40  # looked into for each stream
MAX_FOLDERS = 8  # that a script's `cd` is followed into
_WINDOW_BYTES = 1 << 15  # at each end of a stream
_LINE_BYTES = 2048

_SIGNS = re.compile(
    rb"(?P<read_only>read-only file ?system|\berofs\b)|(?P<busy>resource busy|\bebusy\b)"
    rb"|(?P<denied>permission denied|\beacces\b)|(?P<missing>no such file|\benoent\b|directory nonexistent)"
    rb"|(?P<forbidden>operation not permitted|\beperm\b)"
)
_OVERLAY_SIGNS = re.compile(
    rb"(?im)^.{0,2048}?(?:cross-device link|\bexdev\b|value too large for|\beoverflow\b|permission denied).{0,2048}"
)
_GPG_FAILURE = b"gpg failed to sign the data"  # all that some releases of git tell
_CLUES = [b"read-only file", b"erofs", b"resource busy", b"ebusy", b"ion denied", b"eacces", b"no such f", b"enoent"]
_CLUES += [b"nonexistent", b"not permitted", b"eperm", _GPG_FAILURE]
_OVERLAY_CLUES = [b"cross-device link", b"exdev", b"value too large", b"eoverflow"]
_QUOTED = re.compile(r"(?<!\w)(?:'([^']+)'|\"([^\"]+)\"|\u2018([^\u2019]+)\u2019|`([^`']+)[`'])")
# Programs that do not quote a path, which may then hold anything: bash, dash, sed and git.
_UNQUOTED = re.compile(
    r"(?:^[^:]+: line \d+: (?!cannot )(?:[a-z.]+: )?|^[^:]+: \d+: cannot (?:create|open) |(?:temporary|config) file )"
    r"([^'\"].*): $"
)
# Outside a UTF-8 locale, GNU's programs write 'caf'$'\303\251' or 'caf\303\251'.
_SPLICE = re.compile(rb"'\$'((?:\\[0-3][0-7]{2})+)(?:'')?")
_OCTAL = re.compile(rb"\\([0-3][0-7]{2})")
_CD = re.compile(r"""(?:^|[\s;&|(])(?:cd|pushd) +(?:-- +)?((?:[^\s;&|()'"]|'[^']*'|"[^"]*")+)""")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_ERRNO_NOISE = re.compile(r"(?i)\[errno \d+\]|\(os error \d+\)|\bconnect:|\bline \d+:|unix://")
_REMOVES = re.compile(r"(?i)\b(remov|unlink|renam|mov|delet|rm\b)")
_WRITES = re.compile(r"(?i)\b(creat|writ|touch|mkdir)")
_GIT_CONFIG = re.compile(r"/(\.git|modules/.+|worktrees/[^/]+)/config(\.worktree)?$")
_GIT_ADVICE = (
    "git's config is read-only without the observer, so `git push -u`, `git remote add`, `git branch -m` "
    "and `git config` cannot save their settings. "
    "Use `git push origin HEAD`, a URL in place of a remote's name, or `git -c KEY=VALUE`; or run it outside."
)
_KEY_ADVICE = {
    Purpose.GNUPG_HOME: "To sign with the keys hidden, set network.gpg_agent = true in a policy. "
    "Or commit unsigned: `git commit --no-gpg-sign`.",
    Purpose.SSH_HOME: "To log in or sign with the keys hidden, set network.ssh_agent = true in a policy. "
    "Or commit unsigned: `git commit --no-gpg-sign`.",
}


class GuestTraits(NamedTuple):
    """What inference needs to know of a back end, as `GuestHandle` has it."""

    refuses_with_eperm: bool
    """As one without mounts does. It also closes the host's temporary folders."""
    host_folders: dict[str, str | None]

    def to_host_path(self, path: str) -> str | None:
        return translate(path, self.host_folders)


def ends_of(output: bytes) -> bytes:
    """All of a stream that is looked at."""
    return output if len(output) <= 2 * _WINDOW_BYTES else output[: _WINDOW_BYTES - 1] + b"\n" + output[-_WINDOW_BYTES:]


def has_clue(output: bytes, on_overlay: bool = False) -> bool:
    """Whether it may hold an error message. This is far quicker than the patterns."""
    lowered = output.lower()
    return any(clue in lowered for clue in (_CLUES + _OVERLAY_CLUES if on_overlay else _CLUES))


def infer(
    outputs: Iterable[bytes],
    argv: Sequence[bytes],
    cwd: str,
    home: str,
    protection: Protection,
    guest: GuestTraits,
    disk: FsSnapshot | None = None,
) -> list[Denial]:
    eperm, outputs, disk = guest.refuses_with_eperm, list(outputs), disk or FsSnapshot()
    found = _of_signing(protection, disk) if any(_GPG_FAILURE in ends_of(output) for output in outputs) else []
    clues = [clue for output in outputs if output for clue in _clues(output) if eperm or clue[0] != "forbidden"]
    if not clues:
        return found
    folders = _folders(argv, cwd, home)
    for sign, before, after in clues:
        for path in filter(
            None, (guest.to_host_path(p) for name in _paths(before, after) for p in _places(name, folders, disk))
        ):
            if eperm and sign == "denied" and (late := _of_late_file(before + after, path, protection, disk)):
                found.append(late)
                break
            is_closed = eperm and sign == "denied" and protection.rules.decide(path).access is Access.TEMP
            if denial := _blame("forbidden" if is_closed else sign, before + after, path, protection, disk):
                found.append(denial)
                break
    return found


def _of_signing(protection: Protection, disk: FsSnapshot) -> list[Denial]:
    """Blames a failed signature on the sandbox if it hides a GnuPG home that the host has."""
    homes = [rule for rule in protection.rules if rule.purpose is Purpose.GNUPG_HOME and disk.kind(rule.path)]
    if any(rule.access is not Access.HIDE for rule in homes):  # the agent is granted
        return []
    return [from_verdict("read", PathVerdict(False, rule.path, rule)) for rule in homes[:1]]


def of_overlay(outputs: Iterable[bytes], cwd: str, workspace: str, disk: FsSnapshot | None = None) -> list[Denial]:
    """The two things that an unprivileged overlay cannot do, and a copy can."""
    disk, found = disk or FsSnapshot(), []
    for line in (line for output in outputs for line in _OVERLAY_SIGNS.findall(output[-_WINDOW_BYTES:])[:MAX_LINES]):
        text = os.fsdecode(line).replace("\0", " ")
        names = ["".join(groups) for groups in _QUOTED.findall(text)] + re.split(r"[\s:]+", text)
        for path in (_real(os.path.join(cwd, name), disk) for name in names[:16] if name):
            if within(path, workspace) and path != workspace and (denial := overlay_denial(text, path)):
                found.append(denial)
                break
    return found


def _real(path: str, disk: FsSnapshot) -> str:
    """Unlike os.path.realpath, this follows only as many symlinks as the kernel would."""
    with contextlib.suppress(OSError):
        return disk.real(path)
    return path


def overlay_denial(message: str, path: str) -> Denial | None:
    if reason := _overlay_limit(message.lower(), path):
        return Denial("write", path, f"a stage that is an overlay cannot {reason}", {"stage": "copy"}, False)
    return None


def _overlay_limit(line: str, path: str) -> str | None:
    if "cross-device" in line or "exdev" in line:
        return "rename an existing folder" if os.path.isdir(path) else None
    with contextlib.suppress(OSError):
        found = os.stat(path if os.path.exists(path) else parent(path))
        if (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid()):
            return "write a file of another owner or group"
    return None


def of_file_error(error: OSError, action: Action, name: str, protection: Protection) -> Denial | None:
    """For a file operation of our own, whose error is no hearsay."""
    if error.errno not in (errno.EROFS, errno.EACCES, errno.ENOENT, errno.EBUSY, errno.EPERM):
        return None
    disk = FsSnapshot()
    missing_file = error.errno == errno.ENOENT and judge(protection, "read", name, disk).allowed
    verdict = judge(protection, action, name, disk)
    if verdict.allowed or missing_file or verdict.rule.access is Access.CACHE:
        return None
    if verdict.rule.access is Access.TEMP and (error.errno != errno.ENOENT or not disk.kind(verdict.path)):
        return None
    return dataclasses.replace(from_verdict(action, verdict), observed=True)


def of_violation(kind: str, target: str, protection: Protection) -> Denial | None:
    """For what the system log tells. Most refused reads are of optional files that do not exist anyway."""
    if kind == "network":
        return Denial(kind, target, "only the proxy in $HTTPS_PROXY leads out, to allowed hosts", None, True)
    if kind == "listen":  # libraries try port 0 to see whether there is IPv6
        if not (port := re.fullmatch(r"[^/]*:([1-9]\d{0,4})", target)):
            return None
        rule = "loopback is the host's, so only ports in network.publish can be served"
        return Denial("network", f"localhost:{port[1]}", rule, {"network": {"publish": [int(port[1])]}}, True)
    disk = FsSnapshot()
    action: Action = "write" if kind == "write" else "read"
    with contextlib.suppress(OSError, ValueError):
        verdict = judge(protection, action, target, disk)
        if kind == "socket":
            denial = _blame("denied", "", target, protection, disk)
            return denial and dataclasses.replace(denial, observed=True)
        if not verdict.allowed and (kind == "write" or disk.kind(verdict.path)):
            return dataclasses.replace(from_verdict(kind, verdict), observed=True)
    return None


def from_verdict(kind: str, verdict: PathVerdict) -> Denial:
    advice = _GIT_ADVICE if verdict.rule.basis == "protected" and _GIT_CONFIG.search(verdict.path) else verdict.advice
    if verdict.rule.access is Access.HIDE:
        advice = _KEY_ADVICE.get(verdict.rule.purpose, advice)
    if verdict.rule.basis == "daemon" and "site-packages" in verdict.path:
        advice = "sandboxd is installed in this environment. Give it one of its own, as pipx does."
    if kind == "write" and any(case.covers(verdict.path) for case in known.cases()):  # a note has a better step
        return Denial(kind, verdict.path, str(verdict.rule), None, False)
    return Denial(kind, verdict.path, str(verdict.rule), verdict.grant, False, advice)


def _clues(output: bytes) -> Iterator[tuple[str, str, str]]:
    """Each error's kind, with the text before and after it on its line."""
    if not has_clue(output := ends_of(output)):
        return
    output = _OCTAL.sub(lambda found: bytes([int(found[1], 8)]), _SPLICE.sub(rb"\1", output))
    lines = dict.fromkeys(line[:_LINE_BYTES] for line in output.splitlines())
    signs = [(line, sign) for line in lines if (sign := _SIGNS.search(line.lower()))]
    for line, sign in signs if len(signs) <= MAX_LINES else signs[: MAX_LINES // 2] + signs[-MAX_LINES // 2 :]:
        before, after = (_COLOUR.sub("", os.fsdecode(part)) for part in (line[: sign.start()], line[sign.end() :]))
        if before[-1:] == after[:1] and after[:1] in ("'", '"'):  # a field of its own, as in Node's code: 'EROFS'
            continue
        yield str(sign.lastgroup), before.replace("\0", " "), after.replace("\0", " ")


def _folders(argv: Sequence[bytes], cwd: str, home: str) -> list[str]:
    """Where the command may have been when it failed, latest first. Only a `cd` in its own text can be seen."""
    folders = [cwd]
    for word in _CD.findall(os.fsdecode(b"\n".join(argv)[:_WINDOW_BYTES]))[:MAX_FOLDERS]:
        name = re.sub(r"""['"]""", "", word)
        name = re.sub(r"^(~|\$HOME)(?=/|$)", lambda _: home, name)
        if os.path.isdir(folder := os.path.join(folders[0], name)):
            folders.insert(0, folder)
    return folders


def _places(name: str, folders: list[str], disk: FsSnapshot) -> list[str]:
    """What a name may stand for. A file that exists is likeliest, and then one whose folder does."""
    if name.startswith(".git/"):  # git moves to the top of its repository first
        folders = [*folders, *ancestors(_real(folders[0], disk))]
    paths = dict.fromkeys(os.path.join(folder, name) for folder in folders)
    found = sorted(paths, key=lambda path: (not os.path.lexists(path), not os.path.isdir(parent(path))))
    return found[:1] if name.startswith(".git/") else found


def _paths(before: str, after: str) -> list[str]:
    """What an error line may be about, likeliest first. The last path is the one written, as in `cp a b`."""
    if unquoted := _UNQUOTED.search(before):
        return [unquoted[1]]
    if quoted := ["".join(groups) for groups in _QUOTED.findall(f"{before} {after}")]:
        return quoted[::-1][:4]
    fields = [field.strip(" (") for field in _ERRNO_NOISE.sub("", before).split(": ")]
    fields = [field.rstrip(":") for field in fields if field]
    subject = fields[-1] if fields else ""
    words = [word.strip("():,.;") if word[:1] != "." else word.rstrip("):,;") for word in f"{before} {after}".split()]
    likely = [subject[subject.index(" /") + 1 :]] if " /" in subject else []
    if len(fields) > 1 and (subject.startswith(("/", ".")) or " " not in subject):
        likely.insert(0, subject)  # "PROGRAM: PATH: ERROR"
    elif re.search(r"(?i)\b(create|open|write|file) \S+$", subject):
        likely.append(subject.rpartition(" ")[2])
    return [*likely, *(word.removeprefix("unix://") for word in reversed(words[1:]) if "/" in word)][:4]


def _of_late_file(line: str, path: str, protection: Protection, disk: FsSnapshot) -> Denial | None:
    """Landlock grants the files that lie beside a hidden one singly, and so not one that comes later."""
    rules, real = protection.rules, _real(path, disk)
    if not real or _WRITES.search(line) or rules.decide(real).access is not Access.READ or within(real, "/proc"):
        return None
    if within(real, "/dev") or disk.kind(real) != "file" or not os.access(real, os.R_OK):
        return None
    reason = "the host saved it after the sandbox opened, and Landlock's rights cannot be added to"
    return Denial("read", real, reason, None, False, "Open a new sandbox.")


def of_closed_folder(action: Action, path: str, rule: Rule) -> Denial:
    """For a back end without mounts, which cannot put a private folder in the place of the host's."""
    what, variable = ("closed", "TMPDIR") if rule.access is Access.TEMP else ("read-only", "XDG_CACHE_HOME")
    return Denial(action, path, f"the host's {rule.path} is {what} ({rule.origin})", None, False, f"Use ${variable}.")


def _blame(sign: str, line: str, name: str, protection: Protection, disk: FsSnapshot) -> Denial | None:
    try:
        reading = judge(protection, "read", name, disk)
        kind = disk.kind(reading.path)
        if sign == "forbidden" and reading.rule.access is Access.TEMP and kind != "socket":
            return of_closed_folder("write" if _WRITES.search(line) else "read", reading.path, reading.rule)
        if sign == "forbidden":
            sign = "read_only" if reading.allowed and kind != "socket" else "denied"
        if sign in ("read_only", "busy") or (sign == "denied" and kind == "pipe"):
            return _blame_write(sign, line, name, protection, disk)
    except OSError:
        return None
    if kind == "socket" and (sign == "denied" or not reading.allowed) and os.access(reading.path, os.W_OK):
        grant = {"network": {"unix_sockets": [reading.path]}} if reading.allowed or reading.grant else None
        return Denial("socket", reading.path, "the host's unix sockets are closed to the sandbox", grant, False)
    if reading.allowed:
        return None
    writes = bool(_WRITES.search(line))
    if reading.rule.access is Access.TEMP:
        # It is the sandbox's doing only if the host has what the command missed.
        missed = parent(reading.path) if writes else reading.path
        if sign != "missing" or missed == reading.rule.path or not disk.kind(missed):
            return None
    elif not disk.kind(reading.rule.path):
        return None
    action: Action = "write" if writes else "read"
    return from_verdict(action, judge(protection, action, name, disk))


def _blame_write(sign: str, line: str, name: str, protection: Protection, disk: FsSnapshot) -> Denial | None:
    removes = bool(_REMOVES.search(line))
    verdict = judge(
        protection, "write", name, disk, attempt=Attempt(removes and not protection.rules.at(disk.real(name)))
    )
    if verdict.allowed and not protection.can_grant_by_name(verdict.rule.path) and not disk.kind(verdict.rule.path):
        if not protection.rules.writable(parent(verdict.rule.path)):
            where = "in a stage" if protection.grants_by_name else "without the observer"
            why = f"{where}, a missing path cannot be made: {verdict.rule}"
            return Denial("write", verdict.path, why, None, False, f"Make {verdict.rule.path} outside the sandbox.")
    verdict = of_folder_change(verdict, protection, disk) if removes else verdict
    if verdict.allowed and sign == "busy":  # a folder that is held in place for what is protected in it
        below = (rule for rule in protection.rules if rule.path.startswith(verdict.path + "/") and disk.kind(rule.path))
        rule = next((rule for rule in below if rule.access is not Access.WRITE), None)
        return rule and from_verdict("write", PathVerdict(False, verdict.path, rule))
    if verdict.allowed or verdict.rule.access in (Access.TEMP, Access.CACHE):
        return None
    if verdict.rule.purpose is Purpose.IMAGE:  # a grant would put the host's folder in place of the image's
        return Denial("write", verdict.path, "the image is read-only", None, False, "Build that into the image.")
    return from_verdict("write", verdict)
