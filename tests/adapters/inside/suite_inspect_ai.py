"""Inspect's own tests of a sandbox. Only the entry point loads the adapter."""

import pytest
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403


@pytest.fixture
async def sandbox_env(request):
    if request.node.name in ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"):
        request.applymarker(pytest.mark.xfail(reason="a sandbox has one user", strict=True))
    kind = registry_find_sandboxenv("sandboxd")
    environments = await kind.sample_init("suite", None, {})
    yield environments["default"]
    await kind.sample_cleanup("suite", None, environments, False)
