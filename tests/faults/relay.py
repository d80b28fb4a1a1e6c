"""A TCP proxy, whose kernel acknowledges whatever happens beyond it."""

import contextlib
import select
import socket
import time

from tests.faults.kit import PATIENCE, background


class Relay:
    """Carries one connection. While `cut` is set, it takes bytes and passes none on."""

    def __init__(self, target, idle_limit=PATIENCE):
        self.cut = self._closed = False
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.settimeout(PATIENCE)
        self.address = self._server.getsockname()
        self._running = background(self._run, (target.host, target.port), idle_limit)

    def _run(self, target, idle_limit):
        with (
            self._server.accept()[0] as near,
            socket.create_connection(target) as far,
            contextlib.suppress(ConnectionError),
        ):
            last_traffic = time.monotonic()
            while not self._closed and time.monotonic() < last_traffic + idle_limit:
                for source in select.select([near, far], [], [], 0.01)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    last_traffic = time.monotonic()
                    if not self.cut:
                        (far if source is near else near).sendall(data)

    def close(self):
        self._closed = True
        self._running.result(PATIENCE)
        self._server.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
