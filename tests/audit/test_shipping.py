"""Shipping to real servers, rsyslog and an OpenTelemetry Collector, and to sinks that fail."""

import contextlib
import gzip
import http.server
import json
import os
import shlex
import signal
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
import trustme
from audit_logs import configure, joined, lag, log_lines, serving
from offline import offline
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as otlp
from scenes import Daemon, eventually, own_daemon, write

from sandboxd.audit import heads, shipping
from sandboxd.audit.verify import verify
from sandboxd.manager.audit import AuditKeeper
from sandboxd_api.locations import Locations

BUILD = Path(__file__).parents[2] / "build"
TOKEN = "made-up-sink-token"


def built(pattern):
    found = next(BUILD.glob(pattern), None)
    assert found, f"build/{pattern} is missing. Run `make audit-peers`"
    return found


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(shipping, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(shipping, "MAX_RETRY_SECONDS", 0.05)


@contextlib.contextmanager
def keeping(state, settings):
    """The part of a daemon that ships. Gives its log."""
    (keeper := AuditKeeper(Locations(str(state)), [str(configure(state / "etc", settings))])).start()
    try:
        yield keeper.log
    finally:
        keeper.stop()
        keeper.log.close()


def waiting(state):
    return heads.lags(str(state / "audit"))[0]


@pytest.fixture
def certificates(tmp_path):
    (ca := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    return tmp_path / "ca.pem", tmp_path / "server.pem"


class Receiver(http.server.BaseHTTPRequestHandler):
    """Takes OTLP with the protocol's own messages, and answers as its server's `answer` says."""

    def do_POST(self):
        data = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
        status, kind, body = self.server.answer
        if (status, body) == (200, b""):
            (resource,) = otlp.ExportLogsServiceRequest.FromString(data).resource_logs
            self.server.last = self.path, self.headers, resource.resource
            self.server.taken += resource.scope_logs[0].log_records
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


TAKES = (200, "application/x-protobuf", b"")


@contextlib.contextmanager
def receiving(certificate=None):
    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answer, server.taken = TAKES, []
        server.settings = f"[otlp]\nendpoint = 'http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}'\n"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_otlp_carries_each_line_whole_with_its_head(tmp_path, certificates, monkeypatch):
    for name in ("https_proxy", "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    ca, certificate = certificates
    with (
        receiving(certificate) as server,
        keeping(tmp_path, f"{server.settings}ca_file = '{ca}'\nheaders.x-key = '{TOKEN}'") as log,
    ):
        log.record_or_refuse("command", sandbox="a", argv=['"\udcff\n' * 100_000])
        log.record_or_refuse("denial", sandbox="a", target="/x")
        eventually(lambda: not waiting(tmp_path)["records"])
    assert joined(entry.body.string_value for entry in server.taken) == log_lines(Daemon(tmp_path, {}))
    last, (path, headers, resource) = server.taken[-1], server.last
    assert (last.event_name, last.severity_text, path, headers["x-key"]) == (
        "sandboxd.denial",
        "WARN",
        "/v1/logs",
        TOKEN,
    )
    attributes = {each.key: each.value.string_value or each.value.int_value for each in last.attributes}
    assert attributes == {"sandboxd.audit.seq": 2, "sandboxd.audit.hash": log.head, "sandboxd.sandbox.id": "a"}
    assert {"service.name", "host.name", "process.owner"} <= {each.key for each in resource.attributes}


@pytest.mark.parametrize(
    ("name", "value"),
    [("HEADERS", "x-tenant=other,content-type=text/plain"), ("CLIENT_CERTIFICATE", "/missing.pem")],
)
def test_the_users_own_otlp_variables_have_no_say(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    with receiving() as server, keeping(tmp_path, server.settings) as log:
        log.record_or_refuse("write", path="/a")
        eventually(lambda: server.taken or waiting(tmp_path)["error"])
    assert not waiting(tmp_path)["error"]
    headers = server.last[1]
    assert (headers["x-tenant"], headers["content-type"]) == (None, "application/x-protobuf")


@pytest.mark.parametrize("sink", ["[otlp]\nendpoint = 'https", "[syslog]\nendpoint = 'tls"])
def test_the_environment_cannot_vouch_for_a_server(tmp_path, certificates, monkeypatch, sink):
    for name in ("OTEL_EXPORTER_OTLP_CERTIFICATE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.setenv(name, str(certificates[0]))
    with receiving(certificates[1]) as server, keeping(tmp_path, f"{sink}://127.0.0.1:{server.server_port}'") as log:
        log.record_or_refuse("write", path="/a")
        assert "certificate verify failed" in eventually(lambda: waiting(tmp_path)["error"])
    assert not server.taken


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((503, "", b""), "503"),
        ((401, "", b""), "401"),
        ((302, "", b""), "302"),
        ((200, "text/html", b"<p>"), "web page"),
    ],
)
def test_records_wait_for_a_sink_that_fails_even_across_a_restart(tmp_path, answer, error):
    with receiving() as server:
        with keeping(tmp_path, server.settings) as log:
            log.record_or_refuse("write", path="/a")
            eventually(lambda: not waiting(tmp_path)["records"])
            server.answer = answer
            for _ in range(1500):
                log.record_or_refuse("write", path="/b")
            assert error in eventually(lambda: waiting(tmp_path)["error"])
        assert waiting(tmp_path)["records"] == 1500
        server.answer = TAKES
        with keeping(tmp_path, server.settings) as log:
            log.record_or_refuse("write", path="/c")
            eventually(lambda: not waiting(tmp_path)["records"])
    assert [entry.body.string_value for entry in server.taken] == log_lines(Daemon(tmp_path, {}))
    assert waiting(tmp_path)["error"] is None


def test_records_that_a_collector_discards_are_reported(tmp_path, caplog):
    answer = otlp.ExportLogsServiceResponse(partial_success={"rejected_log_records": 1, "error_message": "too old"})
    with receiving() as server, keeping(tmp_path, server.settings) as log:
        server.answer = 200, "application/x-protobuf", answer.SerializeToString()
        log.record_or_refuse("write", path="/a")
        eventually(lambda: "discarded 1 records: 'too old'" in caplog.text)


def test_a_syslog_server_that_hangs_up_without_reading_has_received_nothing(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        keeping(tmp_path, f"[syslog]\nendpoint = 'tcp://127.0.0.1:{server.getsockname()[1]}'") as log,
    ):
        log.record_or_refuse("write", path="/a")
        with server.accept()[0] as connection:
            connection.recv(1)
        server.close()
        eventually(lambda: waiting(tmp_path)["error"])
    assert waiting(tmp_path)["records"] == 1


@contextlib.contextmanager
def rsyslog(folder, port, certificates=None):
    """With its usual limits. Gives a function that reads each message's fields, as rsyslog parsed them."""
    modules = built("rsyslog/usr/lib/*/rsyslog")
    tls = driver = ""
    if certificates:
        files = zip(("CA", "Cert", "Key"), (*certificates, certificates[1]), strict=True)
        tls = " ".join(f'DefaultNetstreamDriver{kind}File="{file}"' for kind, file in files)
        driver = 'StreamDriver.Name="ossl" StreamDriver.Mode="1" StreamDriver.AuthMode="anon"'
    fields = "%protocol-version% %pri-text% %timereported:::date-rfc3339% %app-name% %msgid% %msg%"
    settings = f"""global(workDirectory="{folder}" {tls})
        module(load="imtcp" {driver})
        input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="audit")
        template(name="fields" type="string" string="{fields}\\n")
        ruleset(name="audit") {{ action(type="omfile" file="{folder}/received" template="fields") }}"""
    command = [
        built("rsyslog/usr/sbin/rsyslogd"),
        "-n",
        "-iNONE",
        "-M",
        modules,
        "-f",
        write(folder / "conf", settings),
    ]
    (received := folder / "received").touch()
    with subprocess.Popen(command, env={"LD_LIBRARY_PATH": str(modules.parent)}) as process:
        try:
            yield lambda: [line.split(" ", 5) for line in received.read_text().split("\n")[:-1]]
        finally:
            process.terminate()


@pytest.mark.integration
def test_rsyslog_over_tls_gets_what_waited_while_it_was_down(tmp_path, certificates, caplog):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with keeping(tmp_path, f"[syslog]\nendpoint = 'tls://127.0.0.1:{port}'\nca_file = '{certificates[0]}'") as log:
        for _ in range(2000):
            log.record_or_refuse("write", path="/a")
        log.record_or_refuse("denial", target='"\\ \n' * 10_000)
        assert "refused" in eventually(lambda: waiting(tmp_path)["error"])
        with rsyslog(tmp_path, port, certificates) as received:
            eventually(lambda: not waiting(tmp_path)["records"])
            eventually(lambda: joined(fields[-1] for fields in received()) == log_lines(Daemon(tmp_path, {})))
    # Now and then rsyslog ends a TLS session badly, and that batch is rightly sent again.
    failed_batches = [said for said in caplog.messages if "cannot ship" in said and "refused" not in said]
    assert len(received()) < 2100 * (1 + len(failed_batches))
    version, priority, time, program, event, text = received()[0]
    assert (version, priority, time, program, event) == (
        "1",
        "audit.info",
        json.loads(text)["time"],
        "sandboxd",
        "write",
    )
    assert received()[-1][1] == "audit.warning"


@pytest.mark.integration
def test_a_sink_that_hangs_blocks_nothing_and_its_copy_later_shows_a_cut(scene, tmp_path):
    with own_daemon() as daemon:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            port = silent.getsockname()[1]
            with (
                serving(daemon, configure(scene.outside, f"[syslog]\nendpoint = 'tcp://127.0.0.1:{port}'")) as process,
                silent.accept()[0],
            ):
                assert daemon.cli("run", "--", "echo", "hi", cwd=scene.ws).stdout == b"hi\n"
                assert lag(daemon)["records"] >= 4 and b"records behind" in daemon.cli("status").stdout
                process.kill()
        with rsyslog(tmp_path, port) as received:
            assert daemon.cli("start").returncode == 0  # with no --ceiling
            eventually(lambda: b"up to date" in daemon.cli("status").stdout)
            daemon.cli("stop")
            eventually(lambda: [fields[-1] for fields in received()] == log_lines(daemon))
        write(tmp_path / "copy/000000000001.jsonl", "".join(f"{fields[-1]}\n" for fields in received()))
        assert not (copy := verify(str(tmp_path / "copy"))).problems
        write(tmp_path / "cut/000000000001.jsonl", "".join(f"{line}\n" for line in log_lines(daemon)[:3]))
        assert daemon.cli("audit", "verify", "--dir", tmp_path / "cut", "--head", copy.head).returncode == 1


@pytest.mark.integration
def test_a_real_collector_takes_the_records_with_its_token(scene):
    """The collector shows what it has taken in a terminal. It and the daemon share a network that has only loopback."""
    collector = f"AUTH_TOKEN={TOKEN} {built('collector/bin/otel-tui')} --host 127.0.0.1 --disable-internal-metrics"
    settings = f"[otlp]\nendpoint = 'http://127.0.0.1:4318'\nheaders.authorization = 'Bearer {TOKEN}'"
    with own_daemon() as daemon:
        tmux = ["tmux", "-f", os.devnull, "-S", str(daemon.state / "tmux")]
        start = shlex.join([*tmux, "new-session", "-d", "-x", "400", "-y", "100", collector])

        def screen():
            return subprocess.run([*tmux, "capture-pane", "-p"], capture_output=True, text=True).stdout

        def beside_collector(*command):
            return offline("sh", "-ec", f'{start}; exec "$@"', "sh", *command)

        try:
            with serving(daemon, configure(scene.outside, settings), beside_collector, SHELL="/bin/sh"):
                assert daemon.cli("run", "--", "echo", "hi", cwd=scene.ws).returncode == 0
                eventually(lambda: not lag(daemon)["records"])
                eventually(lambda: "Traces" in screen())
                subprocess.run([*tmux, "send-keys", "Tab", "Tab"], check=True)
                eventually(lambda: all(line[:150] in screen() for line in log_lines(daemon)))
                assert '"argv":["echo","hi"]' in screen()
        finally:
            pane = subprocess.run([*tmux, "display-message", "-p", "#{pane_pid}"], capture_output=True).stdout
            if pane.strip():
                os.killpg(int(pane), signal.SIGKILL)  # it may outlive its terminal
            subprocess.run([*tmux, "kill-server"], capture_output=True)


def test_the_name_of_a_new_file_is_synced_with_its_records(tmp_path, monkeypatch):
    _, current, new = (str(write(tmp_path / f"{seq:012}.jsonl")) for seq in (1, 5, 9))
    monkeypatch.setattr(shipping.durable, "sync_path", (synced := []).append)
    shipping.sync(str(tmp_path), 7)
    assert synced == [new, current, str(tmp_path)]
