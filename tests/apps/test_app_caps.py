"""Past a cap, an error is a LimitError besides its usual class."""

import os
from types import SimpleNamespace

import pytest
from scenes import write

from sandboxd.apps.agent import config
from sandboxd.apps.batch import rows
from sandboxd.apps.wrap.settings import UserSettings
from sandboxd.audit import records, settings
from sandboxd.audit.log import AuditLog
from sandboxd.manager.callers import Callers
from sandboxd.review.importers import settings as peer_settings
from sandboxd_api.errors import InvalidRequestError, LimitError, PolicyLimitError, RequestLimitError, SetupLimitError


def read_agent_settings(path):
    UserSettings.read(SimpleNamespace(sources={"settings": str(path)}), "settings")


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (lambda path: config.load(path, {}), InvalidRequestError),
        (lambda path: Callers(str(path)), RequestLimitError),
        (lambda path: settings.load([str(path)]), SetupLimitError),
        (read_agent_settings, RequestLimitError),
        (lambda path: peer_settings.from_json(str(path)), PolicyLimitError),
    ],
)
def test_a_settings_file_is_too_large(tmp_path, read, kind):
    os.truncate(path := write(tmp_path / "settings.toml"), 65 << 20)
    with pytest.raises(kind, match="is larger than") as raised:
        read(path)
    assert isinstance(raised.value, LimitError)


@pytest.mark.parametrize("cap", ["MAX_ROWS", "MAX_FILE_CHARACTERS"])
def test_a_jobs_file_is_too_large(tmp_path, monkeypatch, cap):
    monkeypatch.setattr(rows, cap, 1)
    with pytest.raises(RequestLimitError, match="Split it"):
        rows.read_rows(str(write(tmp_path / "jobs.jsonl", "{}\n{}\n")), lambda place, row: None)


@pytest.mark.integration
def test_a_workspace_is_too_large_for_ray(tmp_path, monkeypatch):
    from sandboxd.apps.batch import ray

    monkeypatch.setattr(ray, "MAX_WORKSPACE_BYTES", 1)
    with pytest.raises(SetupLimitError, match="through Ray"):
        ray._pack(str(write(tmp_path / "file", "content").parent))


def test_an_audit_record_is_too_large(tmp_path):
    log = AuditLog(str(tmp_path))
    with pytest.raises(SetupLimitError, match="too large"):
        log.record_or_refuse("grant", grant="x" * records.MAX_LINE_BYTES)
    log.close()
