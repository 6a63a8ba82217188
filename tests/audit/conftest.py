import json

import pytest


@pytest.fixture
def trail(daemon):
    """Reads the daemon's records that have the given fields."""

    def read(**wanted):
        lines = [line for file in sorted((daemon.state / "audit").iterdir()) for line in file.read_bytes().splitlines()]
        return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]

    return read
