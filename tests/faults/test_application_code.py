"""The application's log handlers and finalizers hold up no connection, whatever they do."""

import logging
import socket
import threading

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background


def handle_records(emit):
    handler, log = logging.Handler(), logging.getLogger("ferrule")
    handler.emit = emit
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)


def use_everything(transport):
    client, server = kit.pair(ferrule, transport)
    with client, server, server.expose(b"\1" * MiB) as region:
        client.get(region.key, into := bytearray(MiB), timeout=10)
        assert into == b"\1" * MiB
        receive = server.irecv()
        client.send(into, timeout=10)
        assert receive.wait(timeout=10) == into
    with ferrule.listen(kit.LOOPBACK) as listener:
        with socket.create_connection(("127.0.0.1", listener.address.port), 10) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
            kit.error_of(stranger.recv, 1000)
        assert kit.error_of(ferrule.connect, listener.address, secret="wrong", timeout=10)


def test_stuck_log_handler_stalls_nothing_and_loses_no_record(transport, peer):
    def run(my):
        def emit(record):
            may_go.wait()
            records.append(record.getMessage())

        may_go, records = threading.Event(), []
        handle_records(emit)
        background(use_everything, transport).result(20)
        may_go.set()
        kit.eventually(lambda: sum("connected over" in text for text in records) == 2)

    peer.call(run)


def test_log_handler_may_dial_on_its_first_record(transport, peer):
    def run(my, address):
        def emit(record):
            if not hasattr(my, "log"):
                my.log = ferrule.connect(address, timeout=10)
            my.log.send(record.getMessage().encode())

        handle_records(emit)
        background(use_everything, transport).result(20)

    with ferrule.listen(kit.LOOPBACK, transports=[transport]) as listener:
        peer.start(run, listener.address)
        with listener.accept(timeout=PATIENCE) as connection:
            assert b"listening on" in connection.recv(timeout=PATIENCE)
            peer.result()


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_log_handler_that_raises_stops_neither_connections_nor_later_records(error, peer):
    def run(my):
        def emit(record):
            records.append(record.getMessage())
            raise error

        records = []
        handle_records(emit)
        for _ in range(2):
            background(use_everything, "tcp").result(20)
        kit.eventually(lambda: sum("connected over" in text for text in records) == 4)

    peer.call(run)


@pytest.mark.parametrize("held_by", ["isend", "iput", "iget", "expose", "irecv_into"])
def test_stuck_finalizer_of_a_buffer_stalls_nothing(transport, held_by, peer):
    def run(my):
        class Stuck(bytearray):
            def __del__(self):
                stuck.set()
                threading.Event().wait()

        def hand_over():
            if held_by == "isend":
                client.isend(Stuck(MiB))
                server.recv()
            elif held_by == "expose":
                client.expose(Stuck(MiB))
                server.close()
            elif held_by == "irecv_into":
                receive = client.irecv_into(Stuck(MiB))
                server.send(bytes(MiB))
                del receive
            else:
                getattr(client, held_by)(key, Stuck(MiB))

        stuck = threading.Event()
        client, server = kit.pair(ferrule, transport, max_buffered=0)
        key = server.expose(bytearray(MiB), writable=True).key
        background(hand_over)
        assert stuck.wait(20)
        background(use_everything, transport).result(20)

    peer.call(run)
