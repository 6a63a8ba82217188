"""The daemon's life: one per state folder, until it is stopped or has long been idle."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import socket
import stat

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sandboxd.runtime.runtime import Runtime
from sandboxd.server.service import Service
from sandboxd_client import InvalidRequestError, SetupError
from sandboxd_client._locations import Locations, check_socket_path, make_private, socket_path
from sandboxd_client._v1 import sandbox_pb2, sandbox_pb2_grpc
from sandboxd_client._version import VERSION
from sandboxd_client._wire import MAX_REQUEST_BYTES

MAX_CALLS = 4096  # in flight, over all sandboxes
GRACE_SECONDS = 1.0  # for the last results to be sent
_SERVICE = sandbox_pb2.DESCRIPTOR.services_by_name["SandboxService"].full_name
_log = logging.getLogger(__name__)


def serve(listen: str | None, ceilings: list[str], on_demand: bool) -> None:
    """`on_demand` says that a client started this daemon, which then also ends by itself."""
    locations = Locations.from_environment()
    path = socket_path(listen) if listen else locations.socket
    if not path:
        raise InvalidRequestError(f"cannot listen on {listen}: only a unix socket is supported, as in unix:/run/x/sock")
    path = os.path.abspath(path)
    check_socket_path(path)
    make_private(locations.run)
    make_private(os.path.dirname(path))  # gRPC cannot tell a peer's uid, so the folder is the only lock on the door
    ceilings = [os.path.abspath(file) for file in ceilings]
    os.chdir("/")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with open(locations.daemon_lock, "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"cannot serve: another daemon uses {locations.state}. Run `sandboxd stop`, or set SANDBOXD_HOME"
            ) from None
        _check_unused(path)
        asyncio.run(_serve(locations, path, ceilings, on_demand))


def _check_unused(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(os.lstat(path).st_mode) or probe.connect_ex(path) == 0:
            raise SetupError(f"cannot listen on {path}: it is in use")


async def _serve(locations: Locations, path: str, ceilings: list[str], on_demand: bool) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runtime = Runtime(locations, path, ceilings)
    server = grpc.aio.server(
        options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES)], maximum_concurrent_rpcs=MAX_CALLS
    )
    try:
        sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(Service(runtime, stop, on_demand), server)
        checker = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        await checker.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        server.add_insecure_port(Locations.address_of(path))
        await server.start()
        _log.info("sandboxd %s is listening on unix:%s", VERSION, path)
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 2)
            # With its socket gone, no new client could ever reach it, or stop it.
            if on_demand and (runtime.idle_for_long() or not os.path.exists(path)):
                stop.set()
    finally:
        stopping = asyncio.create_task(server.stop(GRACE_SECONDS))
        await runtime.close()
        await stopping
