"""A daemon on a loopback port, with real certificates."""

import contextlib
import os
import pwd
import re
import signal
import subprocess
import tempfile

import trustme
from scenes import SANDBOXD, scratch, write

from sandboxd_client import Client

ACCOUNT_HOME = pwd.getpwuid(os.geteuid()).pw_dir
TOKENS = {"alice": "alice-0123456789abcdef", "bob": "bob-0123456789abcdef"}


class Remote:
    def __init__(self, folder, state):
        self.folder, self.state, self.authority = folder, state, trustme.CA()
        self.workspaces = folder / "workspaces"
        self.workspaces.mkdir()
        self.ca = str(folder / "ca.pem")
        self.authority.cert_pem.write_to_path(self.ca)
        self.tls = self.issue("server", "127.0.0.1")
        ceiling = write(folder / "ceiling.toml", f'version = 1\nworkspaces = ["{self.workspaces}"]\n')
        lines = "".join(f"{name} {token}\r\n" for name, token in TOKENS.items())
        self.tokens = write(folder / "tokens", f"\ufeff# as Notepad saves it\r\n\r\n{lines}")
        self.options = {
            "--listen": "127.0.0.1:0",
            "--tls-cert": self.tls["cert"],
            "--tls-key": self.tls["key"],
            "--token-file": self.tokens,
            "--ceiling": ceiling,
        }
        self.variables = {"PATH": os.defpath, "HOME": ACCOUNT_HOME, "SANDBOXD_HOME": state, "OWN": "the daemon's"}

    def issue(self, file, *names, by=None, **options):
        leaf = (by or self.authority).issue_cert(*names, **options)
        leaf.cert_chain_pems[0].write_to_path(cert := str(self.folder / f"{file}.pem"))
        leaf.private_key_pem.write_to_path(key := str(self.folder / f"{file}.key"))
        return {"cert": cert, "key": key}

    def command(self, changes):
        """A value of None takes an option away."""
        return [SANDBOXD, "serve", *(f"{name}={value}" for name, value in (self.options | changes).items() if value)]

    @contextlib.contextmanager
    def serving(self, command):
        with subprocess.Popen(command, env=self.variables, stderr=subprocess.PIPE, text=True) as self.process:
            try:
                self.log = ""
                while "listening on unix:" not in self.log:
                    self.log += (line := self.process.stderr.readline())
                    assert line, self.log
                self.address = re.search(r"listening on (\S+) with TLS", self.log)[1]
                yield self
            finally:
                self.process.send_signal(signal.SIGINT)

    def client(self, name=None, **credentials):
        return Client(self.address, **{"ca": self.ca, "token": TOKENS.get(name)} | credentials)

    def environment(self, name):
        return {"SANDBOXD_ADDRESS": self.address, "SANDBOXD_TLS_CA": self.ca, "SANDBOXD_TOKEN": TOKENS[name]}


@contextlib.contextmanager
def prepared():
    """Its files, with no daemon yet. They are not in /tmp, which sandboxes would not see anyway."""
    with (
        scratch() as folder,
        tempfile.TemporaryDirectory(prefix="sandboxd-") as state,
    ):
        yield Remote(folder, state)
