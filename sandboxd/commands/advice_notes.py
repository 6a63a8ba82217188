"""Notes that give the next step for a known failure."""

from operator import attrgetter

from sandboxd.commands.finished import FinishedCommand
from sandboxd.denials import known
from sandboxd.sandbox.grants import REFUSED


async def known_cases(command: FinishedCommand) -> list[str]:
    """Output only picks among our own texts, so a command that forges it gets no word of its own into a note."""
    sandbox, notes = command.sandbox, []
    written = [denial.target for denial in command.denials if denial.kind == "write"]
    for case in known.cases() if sandbox.resolved.confined and (written or command.exit_code) else ():
        if not any(map(case.covers, written)) and not (command.exit_code and case.shows_in(command.tail)):
            continue
        if not case.key:
            notes.append(case.note)
        elif not sandbox.resolved.policy.last(attrgetter(case.key)):
            table, name = case.key.split(".")
            is_allowed = await sandbox.grants.allows({table: {name: True}})
            notes.append(f"{case.note} {case.with_key if is_allowed else REFUSED}")
    return notes
