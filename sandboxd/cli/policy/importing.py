"""`sandboxd policy import`."""

import argparse
import json
import os
import sys

from sandboxd.cli import messages
from sandboxd.cli.policy import subject
from sandboxd.review.importers import claude, codex, srt
from sandboxd.review.importers.draft import Draft
from sandboxd_client import PolicyError

_PEERS = {"codex": codex, "srt": srt, "claude": claude}


def import_policy(arguments: argparse.Namespace) -> int:
    peer, path = _PEERS[arguments.peer], os.path.abspath(arguments.file)
    draft = Draft(subject.resolved("workspace-write", arguments)[0].places)
    try:
        peer.translate(path, draft)
        text = draft.toml(path, f"Imported from {peer.NAME}")
    except UnicodeEncodeError as error:
        raise PolicyError(f"cannot import {path}: this locale has no {error.object!a:.200}. Use a UTF-8 one") from None
    notes = sorted(dict.fromkeys(draft.notes), key=lambda note: note.restriction)
    if arguments.format == "json":
        print(json.dumps({"policy": text, "notes": [note._asdict() for note in notes]}))
    else:
        sys.stdout.buffer.write(text.encode())  # a policy is UTF-8 in any locale
        sys.stdout.flush()
    for note in notes:
        entry = "" if note.entry is None else f" {note.entry!r:.200}"
        messages.say(f"{'RESTRICTION LOST' if note.restriction else 'note'}: {note.setting}{entry}: {note.reason}")
    return int(any(note.restriction for note in notes))
