"""The other side falls silent anywhere in the handshake."""

import contextlib
import logging
import os
import re
import select
import socket
import time

import pytest

import ferrule
from tests.faults import by_hand, kit
from tests.faults.kit import PATIENCE, background, error_of

SECRET = "word"


class Relay:
    """Passes one connection on, but only `limit` bytes of what one side says."""

    def __init__(self, server_address, muted, limit):
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.address = self._listening.getsockname()
        self.reached_limit, self.passed = False, 0
        self.done = background(self._run, server_address, muted, limit)

    def stop_waiting(self):
        """For a client that timed out before it had even dialed."""
        with contextlib.suppress(OSError):
            self._listening.shutdown(socket.SHUT_RDWR)

    def _run(self, server_address, muted, left):
        """Returns the side that hung up first."""
        with (
            self._listening,
            self._listening.accept()[0] as client,
            by_hand.dial(server_address) as server,
        ):
            sides = {client: ("client", server), server: ("server", client)}
            poller = select.poll()
            for sock in sides:
                poller.register(sock, select.POLLIN)
            while True:
                ready = poller.poll(1000 * PATIENCE)[0][0]
                sock = client if ready == client.fileno() else server
                (name, other), data = sides[sock], b""
                with contextlib.suppress(ConnectionResetError):
                    data = sock.recv(4096)
                if not data and name == muted == "server" and self.reached_limit:
                    poller.unregister(sock)  # it hangs up once it has moved to shared memory
                elif not data:
                    return name
                if name == muted:
                    self.reached_limit |= len(data) > left
                    data, left = data[:left], max(0, left - len(data))
                    self.passed += len(data)
                with contextlib.suppress(OSError):
                    other.sendall(data)


def accept_and_drop(listener):
    """A waiting `accept` would put its answer in the hello's record, and so hide a step."""
    with contextlib.suppress(ferrule.Closed):
        while True:
            with contextlib.suppress(ferrule.PeerLost):
                listener.next_request().accept().abort()


def sockets():
    found = set()
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(entry))
    return {name for name in found if name.startswith(("socket:", "/memfd:"))}


def settled(before):
    kit.eventually(lambda: sockets() <= before, "descriptors leaked")


def length_of(side, transport):
    """Of all that it says in a handshake, which depends on the version of OpenSSL."""
    options = {"transports": [transport], "secret": SECRET}
    with ferrule.listen(kit.LOOPBACK, **options) as listener:
        relay = Relay(listener.address, side, 1 << 20)
        dialing = background(ferrule.connect, relay.address, **options)
        server = listener.next_request(timeout=PATIENCE).accept()
        client, length = dialing.result(PATIENCE), relay.passed
    client.abort()
    server.abort()
    relay.done.result(PATIENCE)
    return length


def stalls_within(length):
    """Every byte of the clear hello and of the end, and some in each TLS record between."""
    return sorted({*range(70), *range(70, length, length // 80), *range(length - 40, length)})


def test_client_times_out_naming_the_step_wherever_the_server_stalls(front, transport):
    options = {"transports": [transport], "secret": SECRET}
    steps, before = set(), sockets()
    length = length_of("server", transport)
    limits = stalls_within(length)

    def attempt(limit, timeout=0.3):
        relay = Relay(listener.address, "server", limit)
        error = error_of(lambda: front.connect(relay.address, timeout=timeout, **options).abort())
        if error and not relay.reached_limit:  # the machine was slow, and not the server
            relay.stop_waiting()
            return attempt(limit, 2 * timeout)
        return error, relay.done.result(PATIENCE)

    with ferrule.listen(kit.LOOPBACK, handshake_timeout=PATIENCE, **options) as listener:
        background(accept_and_drop, listener)
        attempts = [background(attempt, limit) for limit in limits]
        attempts.append(background(attempt, length, PATIENCE))
        outcomes = [each.result(PATIENCE) for each in attempts]
    stalled = [outcome for outcome in outcomes if outcome[0]]
    assert outcomes[: len(stalled)] == stalled
    assert len(stalled) == len(limits)
    for error, _ in stalled:
        assert type(error) is TimeoutError
        steps.add(re.sub(r"^timed out after \S+ s |127\.0\.0\.1:\d+", "", str(error)))
    expected = {"waiting for the hello of ", "waiting for  to prove the secret"}
    assert steps >= expected | {"waiting for  to accept"}
    settled(before)


def test_server_drops_a_client_that_stalls_and_logs_the_step(front, transport, caplog):
    caplog.set_level(logging.INFO, "ferrule")
    options = {"transports": [transport], "secret": SECRET}
    before, length = sockets(), length_of("client", transport)
    limits = stalls_within(length)
    with front.listen(kit.LOOPBACK, handshake_timeout=1, **options) as listener:
        relays = [Relay(listener.address, "client", limit) for limit in limits]
        clients = [background(ferrule.connect, relay.address, **options) for relay in relays]
        assert {relay.done.result(PATIENCE) for relay in relays} == {"server"}
        assert {type(client.exception(PATIENCE)) for client in clients} == {ferrule.PeerLost}
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)
    with front.listen(kit.LOOPBACK, **options) as listener:
        whole = Relay(listener.address, "client", length)
        background(error_of, ferrule.connect, whole.address, **options)
        listener.next_request(timeout=PATIENCE).reject()
    steps = re.findall(r"timed out after 1 s (.*)", caplog.text)
    assert len(steps) == len(limits)
    assert set(steps) <= {
        "waiting for its hello",
        "waiting for its proof of the secret",
        "setting up shm",
    }
    settled(before)


def test_connect_times_out_when_the_port_never_answers(front):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address), pytest.raises(TimeoutError, match="opening a TCP"):
            time.sleep(0.05)
            front.connect(address, timeout=0.2)
