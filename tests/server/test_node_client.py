import json
import os
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MODULES = CHECKOUT / "build" / "node" / "node_modules"
PROTO = CHECKOUT / "proto" / "sandboxd" / "v1" / "sandbox.proto"


def test_a_node_client_runs_a_command_from_the_proto_alone(scene):
    assert MODULES.exists(), "@grpc/grpc-js is not here yet. Run `make build/node/ready`"
    forbidden = scene.outside / "file"
    script = f"tee -a received; touch {forbidden}; exit 3"

    done = subprocess.run(
        ["node", Path(__file__).with_name("node_client.js"), PROTO, scene.daemon.address, scene.ws, script],
        env=os.environ | {"NODE_PATH": str(MODULES)},
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert done.returncode == 0, done.stderr
    expected = {"exitCode": 3, "ending": "ENDING_EXITED", "stdout": "from node\n", "denied": [str(forbidden)]}
    assert json.loads(done.stdout) == {"unary": expected, "streamed": expected}
    assert (scene.ws / "received").read_text() == "from node\n" * 2
    assert not forbidden.exists()
