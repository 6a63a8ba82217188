import pytest


@pytest.fixture
def shell_env(scene, monkeypatch):
    """Lets a test start `sandboxd` itself, as a shell would."""
    monkeypatch.setenv("SANDBOXD_HOME", str(scene.daemon.state))
    monkeypatch.chdir(scene.ws)
