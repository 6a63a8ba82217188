"""Everyday tools work under the default policy."""

import os
import subprocess

import pytest
from scenes import python, succeeds, write

PROGRAM = '#include <stdio.h>\nint main(void) { puts("built"); }\n'
PYTHON = {
    "a process pool": "import multiprocessing as m; print(m.Pool(2).map(abs, [-7])[0])",
    "a unix socket of its own": "import multiprocessing as m; print(m.Manager().list([7])[0])",
    "asyncio with threads": "import asyncio as a; print(a.run(a.to_thread(abs, -7)))",
    "a terminal": "import os; a, b = os.openpty(); os.write(a, b'7\\n'); print(int(os.read(b, 9)))",
    "a server of its own": "from socket import *; s = create_server(('127.0.0.1', 0)); "
    "create_connection(('localhost', s.getsockname()[1])).send(b'7'); print(int(s.accept()[0].recv(1)))",
    "its own account and interfaces": "import os, pwd, socket; pwd.getpwuid(os.getuid()); socket.if_nameindex(); "
    "print(7)",
}


@pytest.mark.parametrize("feature", PYTHON)
def test_python_can_use(box, feature):
    assert succeeds(box, python(PYTHON[feature])) == "7\n"


def test_shell_plumbing_works(box):
    script = "cat <(echo a) - > /dev/stdout <<< b; echo > /dev/stderr; mkfifo p; echo c > p & cat p; yes | head -1"
    assert succeeds(box, script) == "a\nb\nc\ny\n"


def test_bytes_and_arguments_pass_through_unchanged(box):
    data, words = bytes(range(256)) * 2000, ["a b", "$HOME", "it's", "two\nlines", "*", "é中"]
    assert box.run(["cat"], stdin=data).stdout == data
    assert box.run(["printf", "%s|", *words]).stdout.decode() == "|".join(words) + "|"


def test_a_virtual_environment_can_be_made_and_used(box):
    assert succeeds(box, "python3 -m venv --without-pip .venv; .venv/bin/python -c 'print(7)'") == "7\n"


def test_a_c_program_can_be_built_traced_and_debugged(scene, box):
    write(scene.ws / "a.c", PROGRAM)
    assert succeeds(box, "make -s -j2 CFLAGS=-g a; ./a") == "built\n"
    assert 'write(1, "built' in succeeds(box, "strace -f -e write ./a 2>&1")
    session = succeeds(box, "gdb -nx -batch -ex 'break main' -ex run -ex continue ./a")
    assert "Breakpoint 1, main" in session
    assert "exited normally" in session


def test_java_compiles_and_runs(scene, box):
    write(scene.ws / "A.java", "class A { public static void main(String[] a) { System.out.println(7); } }")
    assert succeeds(box, "java A.java") == "7\n"


@pytest.fixture
def rust(monkeypatch):
    """Asked before HOME moves, since rustup finds its toolchains from there."""
    root = subprocess.run(["rustc", "--print", "sysroot"], capture_output=True, text=True, check=True).stdout.strip()
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("CARGO_HOME", raising=False)


def test_cargo_builds_and_runs(rust, box):
    assert succeeds(box, "cargo new -q app; cd app; cargo run -q --offline") == "Hello, world!\n"


def test_npm_installs_a_package(scene, box):
    write(scene.ws / "lib/package.json", '{"name": "lib", "version": "1.0.0"}')
    write(scene.ws / "lib/index.js", "console.log(7)")
    write(scene.ws / "package.json", "{}")
    script = "tar czf lib.tgz lib; npm install -s --offline --no-audit --no-update-notifier ./lib.tgz; node -r lib -e 0"
    assert succeeds(box, script) == "7\n"
