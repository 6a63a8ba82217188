import json


def test_doctor_finds_every_wall_in_force(daemon):
    done = daemon.cli("doctor", "--json")
    assert done.returncode == 0, done
    assert {"sandbox", "credentials", "landlock", "limits"} <= {
        check["name"] for check in json.loads(done.stdout)["checks"]
    }
