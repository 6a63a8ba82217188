"""A command chooses the paths that its errors name, so following them must not hold up the daemon."""

import pytest

from sandboxd.denials import evidence


def test_following_symlinks_in_the_daemon_stops_when_its_time_is_used_up(tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to("target")
    monkeypatch.setattr(evidence, "QUICK_CPU_SECONDS", 600)
    assert evidence._HurriedSnapshot().real(str(link)).endswith("/target")
    monkeypatch.setattr(evidence, "QUICK_CPU_SECONDS", -1)
    with pytest.raises(evidence._TooSlowError):
        evidence._HurriedSnapshot().real(str(link))
