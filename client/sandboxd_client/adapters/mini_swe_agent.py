"""An environment for mini-swe-agent."""

import contextlib
import platform
import weakref
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel, ConfigDict

from sandboxd_client import Client, Sandbox
from sandboxd_client.adapters import _commands
from sandboxd_client.adapters._box import Box, finish

__all__ = ["SandboxdEnvironment"]

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid", title="SandboxdEnvironment")  # a misspelt `policy` must not pass
    cwd: str = ""
    env: dict[str, str] = {}
    timeout: float = _commands.DEFAULT_SECONDS
    workspace: str | None = None
    policy: str | dict[str, Any] | list[str | dict[str, Any]] | None = None


class SandboxdEnvironment:
    """Runs each action in `box`, or else in a sandbox of its own, made from `workspace` and `policy`."""

    def __init__(self, box: Sandbox | None = None, **config: Any) -> None:
        self.config = settings = _Config(**config)
        if box and (settings.workspace or settings.policy):
            raise ValueError("cannot set the workspace or the policy of a sandbox that is open already")
        with contextlib.ExitStack() as stack:
            if not box:
                client = stack.enter_context(Client())
                box = stack.enter_context(client.sandbox(workspace=settings.workspace, policy=settings.policy))
            self._box, self._description = Box(box, blocking=True), box.describe()
            # The `mini` command never calls `cleanup`.
            self._close = weakref.finalize(self, stack.pop_all().close)

    def cleanup(self) -> None:
        """Closes the sandbox, if it is this environment's own."""
        self._close()

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        script, settings = _commands.merged(action.get("command", "")), self.config
        result = finish(
            _commands.shell(self._box, script, timeout or settings.timeout, cwd or settings.cwd, settings.env)
        )
        output = result.stderr.decode(errors="replace")
        first, _, submission = output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and not result.exit_code and not result.truncated:  # half a patch is no answer
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": result.exit_code, "exception_info": _commands.notes(result)}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Adds `sandbox`, what it allows. The host's variables, which may be secret, are left out."""
        return self.config.model_dump() | platform.uname()._asdict() | {"sandbox": self._description} | kwargs

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": kind}}}
