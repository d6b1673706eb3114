"""Serves /metrics, /healthz and /readyz from threads, so that they answer even when the event loop is stuck."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from cannstream.events.text import printable
from cannstream.metrics.health import Health
from cannstream.metrics.systemd import notifying

CLIENT_TIMEOUT_SECONDS = 10
MAX_CONNECTIONS = 32


@contextmanager
def serve(host: str, port: int, registry: CollectorRegistry, health: Health) -> Iterator[int]:
    """Serve while the block runs, and give the port. Raises `OSError` if it cannot bind."""
    with _Server(host, port, registry, health) as server:
        thread = threading.Thread(target=server.serve_forever, args=(None,), name="metrics", daemon=True)
        thread.start()
        try:
            with notifying(health):
                yield server.socket.getsockname()[1]
        finally:
            # Wakes the thread, which would otherwise have to poll.
            server.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()
            thread.join()


class _Server(ThreadingTCPServer):
    """Hangs up on its oldest client when it is full, so slow ones neither use up descriptors nor keep a probe out."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, registry: CollectorRegistry, health: Health) -> None:
        self.registry = registry
        self.health = health
        self._clients: list[socket.socket] = []
        self._clients_lock = threading.Lock()
        try:
            found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        except UnicodeError as error:
            raise OSError(f"{host!r} is not a host name") from error
        self.address_family, _, _, _, address = found[0]
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._clients_lock:
            self._clients.append(request)
            if len(self._clients) > MAX_CONNECTIONS:
                with suppress(OSError):
                    self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._clients_lock, suppress(ValueError):
            self._clients.remove(request)
        super().shutdown_request(request)


class _Handler(MetricsHandler):
    """Answers the three routes. A health check that fails gets status 503 and its reasons, one to a line."""

    server: _Server
    timeout = CLIENT_TIMEOUT_SECONDS

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                self.registry = self.server.registry
                super().do_GET()
            case "/healthz":
                self._answer_check(self.server.health.why_not_alive())
            case "/readyz":
                self._answer_check(self.server.health.why_not_ready())
            case _:
                self._answer(HTTPStatus.NOT_FOUND, ["not found: try /metrics, /healthz or /readyz"])

    def _answer_check(self, reasons: list[str]) -> None:
        self._answer(HTTPStatus.SERVICE_UNAVAILABLE if reasons else HTTPStatus.OK, reasons or ["ok"])

    def _answer(self, status: HTTPStatus, lines: list[str]) -> None:
        body = "".join(f"{printable(line)}\n" for line in lines).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
