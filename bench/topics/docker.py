"""What a call costs in a container, on an engine that is started for the purpose."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from bench.measure import Comparison
from bench.site import SANDBOXD, Site, succeeded

NAME = 'warm box.run(["true"]) in Docker'


def comparisons(site: Site) -> Iterator[Comparison]:
    if os.geteuid() != 0 or not shutil.which("dockerd", path="/usr/sbin:/usr/bin"):
        print(f"{NAME:<38} not run: it needs root, and the engine that `make docker-packages` installs")
        return
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from conformance import engines

    with engines.running() as engine, mock.patch.dict(os.environ, DOCKER_HOST=engine.address):
        subprocess.run([SANDBOXD, "stop"], capture_output=True, check=True)  # the next daemon learns of the engine
        with site.client.sandbox(workspace=site.workspace, policy=engines.POLICY) as box:
            (container,) = engine.api.containers()
            yield Comparison(
                NAME,
                lambda: succeeded(box.run(["true"])),
                "docker exec",
                lambda: site.host("docker", "--host", engine.address, "exec", container["Id"], "true"),
                target=0.1,
                rounds=50,
            )
