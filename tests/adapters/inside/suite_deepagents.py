"""LangChain's own tests of a sandbox."""

from importlib.metadata import version

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandboxd_client.adapters.deepagents import SandboxdBackend

# Since 0.7, deepagents' own file tools overwrite files and glob only files, by absolute path. These expect otherwise.
OUTDATED = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_with_directories",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_question_mark",
}


class TestSandboxdBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, client):
        with client.sandbox(upload=True) as box:
            yield SandboxdBackend(box)


@pytest.fixture(autouse=True)
def excuse(request):
    if request.node.name in OUTDATED and not version("deepagents").startswith("0.6."):
        request.applymarker(pytest.mark.xfail(reason="the suite disagrees with deepagents", strict=True))
