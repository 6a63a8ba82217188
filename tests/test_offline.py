import json
import os
import sys

from offline import run_offline

LOOK_AROUND = """
import json, os, socket
from sandboxd_client import Client

with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
with Client() as client:
    output = client.run("cat README").stdout.decode()
print(json.dumps([os.geteuid(), os.environ["HOME"], os.environ.get("API_KEY"), output]))
"""


def test_offline_code_has_loopback_a_scratch_home_and_the_daemon(scene, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")
    done = run_offline(scene, sys.executable, "-c", LOOK_AROUND)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [os.geteuid(), str(scene.home), None, "hello\n"]


def test_offline_code_has_no_route_out(scene):
    done = run_offline(scene, "sh", "-c", "PATH=$PATH:/usr/sbin:/sbin; ip -json link show up; ip -json route")
    links, routes = map(json.loads, done.stdout.splitlines())
    assert ([link["ifname"] for link in links], routes) == (["lo"], [])
