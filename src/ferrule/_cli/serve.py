"""`ferrule serve`: a thread for each client, and a line for each thing that happens."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading

import ferrule
from ferrule._cli.arguments import read_protection
from ferrule._cli.failures import reason_of, step
from ferrule._cli.service import MAX_SIZE, SERVICES, WELCOME

_MAX_CLIENTS = 32  # each may hold a thread and twice MAX_SIZE
_LINES = {
    "listening": "listening on {address}",
    "connected": "{peer} connected over {transport}",
    "closed": "{peer} closed after {messages} messages",
    "failed": "{peer} failed: {reason}",
    "rejected": "{peer} was rejected: {reason}",
}


def run(given: argparse.Namespace) -> None:
    protection = read_protection(given)
    with step("listening"):
        listener = ferrule.listen(
            given.address,
            transports=given.transports,
            max_message_size=MAX_SIZE,
            ping_reply=WELCOME,
            **protection,
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if given.until_end_of_input:
        threading.Thread(target=_close_at_end_of_input, args=[listener], daemon=True).start()
    host = _Host(given.json)
    with contextlib.suppress(KeyboardInterrupt), step("listening"), listener:
        host.report("listening", address=str(listener.address))
        for request in listener:
            host.admit(request)
    host.fall_silent()


def _close_at_end_of_input(listener: ferrule.Listener[ferrule.Connection]) -> None:
    """A server that another command started must not outlive it, however that one ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    listener.close()


class _Host:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._places = threading.Semaphore(_MAX_CLIENTS)
        self._output = threading.Lock()

    def report(self, event: str, **facts: object) -> None:
        if self._as_json:
            line = json.dumps({"event": event, **facts})
        else:
            line = _LINES[event].format_map(facts)
        with self._output, contextlib.suppress(OSError):  # clients matter more than the log
            print(line, flush=True)

    def fall_silent(self) -> None:
        """Python aborts if it exits while a daemon thread is printing."""
        self._output.acquire()

    def admit(self, request: ferrule.Request[ferrule.Connection]) -> None:
        if request.private_data not in SERVICES:
            self._reject(request, "this is `ferrule serve`, which takes no private data")
        elif not self._places.acquire(blocking=False):
            self._reject(request, f"`ferrule serve` has {_MAX_CLIENTS} clients already")
        else:
            threading.Thread(target=self._attend, args=[request], daemon=True).start()

    def _reject(self, request: ferrule.Request[ferrule.Connection], reason: str) -> None:
        request.reject(reason.encode())
        self.report("rejected", peer=str(request.peer_address), reason=reason)

    def _attend(self, request: ferrule.Request[ferrule.Connection]) -> None:
        peer = str(request.peer_address)
        try:
            with request.accept(WELCOME) as connection, contextlib.suppress(ferrule.Closed):
                self.report("connected", peer=peer, transport=connection.transport)
                SERVICES[request.private_data](connection)
        except OSError as error:
            self.report("failed", peer=peer, reason=reason_of(error))
        else:
            self.report("closed", peer=peer, messages=connection.stats()["messages_received"])
        finally:
            self._places.release()
