"""The servers of the tests' world. Each notes what reached it."""

import contextlib
import functools
import http.server
import socket
import ssl
import threading

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import trustme
from network.world import PUBLIC

ALLOWED, OTHER = "allowed.example.com", "other.example.com"


class Server:
    """Calls `handle` with each connection, in a thread."""

    def __init__(self, listener, handle):
        self._listener, self._handle = listener, handle
        self.port = None if listener.family == socket.AF_UNIX else listener.getsockname()[1]
        self.reached = []
        """The address that each connection came to."""
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                self.reached.append(connection.getsockname()[0])
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with connection, contextlib.suppress(OSError):
            self._handle(connection)


def echo(connection):
    while data := connection.recv(1 << 16):
        connection.sendall(data)


def tell_address(connection):
    connection.sendall(connection.getsockname()[0].encode())


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


class Names:
    """The host's DNS server. A name is at PUBLIC unless `records` has a list of addresses, or a function, for it."""

    def __init__(self, world):
        self.records, self.asked = {}, []
        self._socket = world.socket(kind=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            wire, client = self._socket.recvfrom(4096)
            response = dns.message.make_response(dns.message.from_wire(wire), recursion_available=True)
            question = response.question[0]
            name, six = question.name.to_text(omit_final_dot=True), question.rdtype == dns.rdatatype.AAAA
            record = self.records.get(name, [PUBLIC])
            if not six:
                self.asked.append(name)
            if not record:
                response.set_rcode(dns.rcode.NXDOMAIN)
            addresses = ([] if six else record()) if callable(record) else record
            if addresses := [address for address in addresses if (":" in address) == six]:
                response.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", question.rdtype, addresses))
            self._socket.sendto(response.to_wire(), client)


class Web:
    """Serves a folder at PUBLIC, over HTTP and HTTPS, under any name. /to/URL redirects."""

    def __init__(self, world, stack):
        self.folder, self.ca_file, self.requests = world.root / "www", world.root / "ca.pem", []
        self.folder.mkdir()
        (self.folder / "index.html").write_text("welcome\n")
        self.ca = trustme.CA()
        self.ca.cert_pem.write_to_path(self.ca_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert("*.example.com", PUBLIC).configure_cert(context)
        page = functools.partial(_Page, client_address=("", 0), server=self, directory=self.folder)

        def secure(connection):
            with context.wrap_socket(connection, server_side=True) as wrapped:
                page(wrapped)

        for port, handle in (80, page), (443, secure):
            stack.callback(Server(world.listen(PUBLIC, port), handle).close)

    @property
    def hosts(self):
        return {request.headers["Host"] for request in self.requests}


class _Page(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        if not self.path.startswith("/to/"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/to/"))
        return self.end_headers()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
