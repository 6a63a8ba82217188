"""What `wrap` says before and after a session. In between it says nothing, as the agent may own the whole screen."""

import os
import shlex

from sandboxd.apps.wrap.denials import DenialLog
from sandboxd.apps.wrap.session import Session
from sandboxd.cli import messages, patch_file, undo
from sandboxd_api.explain import explain_denial, explain_ending
from sandboxd_api.types import Event
from sandboxd_client import Client, Denial, InvalidRequestError, RefusedError, Result, Sandbox, SandboxdError

MAX_LISTED = 8  # lines in each part
_INDENT = " " * 10


class Account(messages.DenialPrinter):
    def __init__(
        self, agent: str, client: Client, box: Sandbox, session: Session, log: DenialLog, patch_path: str | None
    ) -> None:
        """Takes the checkpoint."""
        super().__init__()
        self._agent, self._client, self._box, self._session, self._log = agent, client, box, session, log
        self._patch_path, self._checkpoint = patch_path, None
        self._outcome: bool | None = None
        self._renewed = [login for login in session.access.logins if login.has_outrun_host()]
        messages.say(
            f"{agent} runs in the sandbox {box.id} ({box.info.mode}). To see what is refused: sandboxd denials"
        )
        try:
            self._checkpoint = box.checkpoint()
        except RefusedError as error:
            if not session.is_staged:
                session.warnings.append(f"`sandboxd undo` will not cover this session: {error}")
        for warning in session.warnings:
            messages.say(warning)
        messages.say_ports(box.info.ports)

    def show(self, event: Event) -> None:
        if isinstance(event, Denial) and event.observed:
            try:
                self._log.add(event)
            except OSError:  # a full disk must not end the agent. The denial is still counted at the end
                self._missed += 1

    def finish(self, result: Result) -> None:
        for denial in result.denials:
            self.show(denial)
        self._finish_line()
        for line in filter(None, [*result.notes, explain_ending(result)]):
            messages.say(line)
        self.give()

    def give(self) -> bool:
        """Closes the sandbox and prints the account, once. Returns whether all of that worked."""
        if self._outcome is None:
            self._outcome = False
            try:
                self._close()
                self._say_changes()
                self._say_denials()
                self._outcome = True
            except (SandboxdError, OSError) as error:
                messages.say(f"cannot give an account of the session: {error}")
        return self._outcome

    def _close(self) -> None:
        if not self._checkpoint:
            self._save_stage()
        for denial in self._box.close():
            self.show(denial)
        if any(login.has_outrun_host() for login in self._session.access.logins if login not in self._renewed):
            messages.say(f"the login was renewed here, so outside sandboxd {self._agent} may ask you to log in again")

    def _save_stage(self) -> None:
        try:
            patch = self._box.diff()
        except InvalidRequestError:  # it has no stage
            return
        if patch or self._patch_path:
            patch_file.save(path := self._patch_path or f"{self._session.homes}/{self._box.id}.patch", patch)
        if not patch:
            messages.say("no files changed")
            return
        # Below a repository's top, git would silently skip files.
        is_top = os.getcwd() == (workspace := self._box.info.workspace) and os.path.exists(".git")
        where = [] if is_top else ["-C", workspace, "--work-tree=."]
        command = shlex.join(["git", *where, "apply", os.path.abspath(path)])
        messages.say(f"the changes were staged. To apply them: {command}")

    def _say_changes(self) -> None:
        if not self._checkpoint:
            return
        files = self._client.changes(self._checkpoint, workspace=self._box.info.workspace).files
        own = [file for file in files if ".git" not in file.path.split("/")]
        if not files:
            messages.say("no files changed")
            return
        what = [f"{len(own)} file{'s' * (len(own) != 1)}"] * bool(own) + ["the git repository"] * (own != files)
        which = f"--checkpoint {self._checkpoint}"  # the workspace's latest may be another session's
        messages.say(f"changed {' and '.join(what)}. To take that back: sandboxd undo {which}")
        _list([undo.describe(file) for file in own], f"sandboxd changes {which}")

    def _say_denials(self) -> None:
        denials = self._log.denials.values()
        if refused := [explain_denial(denial)[0] for denial in denials if not denial.held]:
            command = f"sandboxd denials {self._box.id}"
            messages.say(f"{len(refused)} denial{'s' * (len(refused) > 1)}. For the grants: {command}")
            _list(refused, command)
        if held := list(dict.fromkeys(it.path for it in self._client.held(workspace=self._box.info.workspace))):
            messages.say(f"{len(held)} held change{'s' * (len(held) > 1)}. To review: sandboxd held diff")
            _list(list(map(os.path.relpath, held)), "sandboxd held list")


def _list(lines: list[str], command: str) -> None:
    more = [f"and {len(lines) - MAX_LISTED} more: {command}"] if lines[MAX_LISTED:] else []
    for line in lines[:MAX_LISTED] + more:
        messages.say(line, prefix=_INDENT)
