"""What transfers ask of an adapter. Soft-RoCE stands in for one, and verbs_count.c counts."""

import contextlib
import os
import time
from pathlib import Path

import pytest

import ferrule
from tests.contract.remote import Remote
from tests.rdma.guest.support import PATIENCE, PROVIDER, SCRATCH, A, B, eventually, netem

__test__ = PROVIDER == "rxe"  # which has memory windows
KiB, MiB = 1 << 10, 1 << 20


class Side(Remote):
    def __init__(self, *prefix):
        super().__init__("blocking", [*prefix, "env", f"LD_PRELOAD={SCRATCH}/verbs_count.so"])

        @self.start
        def _(state):
            import ctypes

            from ferrule._transports.rdma import sysfs

            sysfs.is_software = lambda name: False
            state["take"] = ctypes.CDLL(None).verbs_count_take
            state["take"].restype = ctypes.c_char_p

    def counts(self):
        return self.call(lambda take: __import__("json").loads(take()))

    def limit_locked_memory(self, size):
        self.call(lambda: __import__("resource").setrlimit(8, (size, -1)))


@pytest.fixture(scope="module")
def processes():
    backlog = Path("/proc/sys/net/core/netdev_max_backlog")
    usual = backlog.read_text()
    backlog.write_text("20000")
    # The second has CAP_IPC_LOCK, of which the harness has relieved this process.
    sides = Side(), Side("setpriv", "--securebits", "-noroot")
    yield sides
    for side in sides:
        side.kill()
    backlog.write_text(usual)


@pytest.fixture
def sides(processes):
    yield processes
    for side in processes:
        side.limit_locked_memory(-1)

        @side.call
        def _(state):
            for held in [*state.pop("connections", ()), state.pop("memory", None)]:
                if held is not None:
                    getattr(held, "abort", held.close)()

    for side in processes:
        eventually(lambda side=side: side.counts()["registered_now"] == 0)


def connect(client, server, count=1):
    listening, source = f"rdma://{A}:0", B

    @server.call
    def address(state):
        state["listener"] = ferrule.listen(listening)
        return str(state["listener"].address)

    @server.start
    def _(state, listener):
        with listener:
            state["connections"] = [listener.accept() for _ in range(count)]
        state["connection"] = state["connections"][0]

    @client.call
    def _(state):
        state["connections"] = [ferrule.connect(address, source=source) for _ in range(count)]
        state["connection"] = state["connections"][0]

    server.result()


def make_buffers(sides, size, *, registered):
    data = os.urandom(KiB)
    for side in sides:

        @side.call
        def _(state):
            state["buffer"] = memoryview(bytearray(data * (size // len(data))))
            if registered:
                state["memory"] = ferrule.register(state["buffer"])


def await_rails(sides):
    def reasons_for_none(connections):
        return [each.stats()["slow_path"] for each in connections if not each.stats()["adapters"]]

    for side in sides:
        deadline = time.monotonic() + PATIENCE
        while reasons := side.call(reasons_for_none):
            assert time.monotonic() < deadline, reasons
            time.sleep(0.1)


def count(sides, first, second, delay=0):
    """The counts of each side while it runs its function."""
    for side in sides:
        side.counts()
    with netem(f"delay {delay}ms limit 20000", "veth0") if delay else contextlib.nullcontext():
        sides[1].start(second)
        sides[0].call(first)
        sides[1].result()
    return [side.counts() for side in sides]


def send_in_turn(sides, messages, size, delay=0):
    def send(connection, buffer):
        for _ in range(messages):
            connection.send(buffer[:size])
        connection.flush()

    def receive(connection, buffer):
        for _ in range(messages):
            connection.recv_into(buffer)

    return count(sides, send, receive, delay)


def test_small_messages_go_inline_and_are_seldom_signalled(sides):
    connect(*sides)
    make_buffers(sides, KiB, registered=False)

    def send(connection, buffer):
        for _ in range(1000):
            connection.send(buffer[:64])

    def receive(connection, buffer):
        for _ in range(1000):
            connection.recv_into(buffer)

    sender, receiver = count(sides, send, receive)
    assert 1000 <= sender["send"] == sender["inlined"] == sender["doorbells"] - sender["probes"]
    assert sender["signalled"] - sender["probes"] <= 32
    assert receiver["recv_calls"] <= 125


def test_copied_messages_fill_the_link_and_register_nothing(sides):
    connect(*sides)
    make_buffers(sides, MiB, registered=False)
    sender, _ = send_in_turn(sides, 100, 32 * KiB, delay=200)
    assert sender["send"] <= 200
    assert sender["max_bytes_in_flight"] >= 512 * KiB
    for counts in send_in_turn(sides, 20, MiB):
        assert counts["reg_mr"] == counts["bind"] == 0
        assert counts["remote_keys_now"] == 1  # of the blank page


def test_registered_message_takes_a_bind_and_an_invalidation(sides):
    make_buffers(sides, MiB, registered=True)
    connect(*sides)
    await_rails(sides)
    sender, receiver = send_in_turn(sides, 20, MiB)
    assert sender["reg_mr"] == receiver["reg_mr"] == 0
    assert sender["bind"] == sender["invalidate"] == 20
    assert receiver["bytes"] >= 20 * MiB
    assert sender["bytes"] < 64 * KiB


def test_loans_overlap_and_share_their_control_messages(sides):
    connect(*sides)
    size = 128 * KiB
    make_buffers(sides, 100 * size, registered=True)
    await_rails(sides)

    def send(connection, buffer):
        for each in [connection.isend(buffer[at:][:size]) for at in range(0, len(buffer), size)]:
            each.wait()

    def receive(connection, buffer):
        places = range(0, len(buffer), size)
        for each in [connection.irecv_into(buffer[at:][:size]) for at in places]:
            each.wait()

    sender, receiver = count(sides, send, receive, delay=100)
    assert (sender["bind"], sender["reg_mr"], receiver["reg_mr"]) == (100, 0, 0)
    assert receiver["max_rdma_in_flight"] >= 8
    assert sender["send"] + receiver["send"] <= 200


def expose(sides):
    @sides[1].call
    def _(state, connections, buffer):
        state["regions"] = [each.expose(buffer) for each in connections]
        for each, region in zip(connections, state["regions"], strict=True):
            each.send(region.key)

    @sides[0].call
    def _(state, connections):
        state["keys"] = [each.recv() for each in connections]

    await_rails(sides)


def test_small_gets_register_nothing_overlap_and_are_chained(sides):
    connect(*sides)
    make_buffers(sides, 400 * KiB, registered=False)
    expose(sides)

    def in_turn(connection, keys, buffer):
        for _ in range(100):
            connection.get(keys[0], buffer[:8])

    def together(connection, keys, buffer):
        places = range(0, len(buffer), 4096)
        for each in [connection.iget(keys[0], buffer[at:][:4096], offset=at) for at in places]:
            each.wait()

    def batch(connection, keys, buffer):
        connection.get_many(keys[0], range(99 * 4096, -1, -4096), 4096, into=buffer)

    reader, owner = count(sides, in_turn, lambda: None)
    assert (reader["read"], reader["reg_mr"], owner["reg_mr"]) == (100, 0, 0)
    reader, _ = count(sides, together, lambda: None, delay=1000)
    assert (reader["read"], reader["reg_mr"], reader["max_rdma_in_flight"]) == (100, 0, 64)
    reader, _ = count(sides, batch, lambda: None)
    assert (reader["read"], reader["reg_mr"]) == (100, 0)
    assert reader["doorbells"] <= 13


def test_capability_lifts_the_locked_memory_limit(sides):
    receiver, sender = sides
    sender.limit_locked_memory(64 * KiB)
    connect(*sides)
    make_buffers(sides, 16 * MiB, registered=False)
    send_in_turn((sender, receiver), 1, 4 * MiB)
    await_rails(sides)
    sent, received = send_in_turn((sender, receiver), 1, 16 * MiB)
    assert sent["reg_mr"] == sent["dereg_mr"] == sent["bind"] == received["reg_mr"] == 4
    assert received["max_bytes_in_flight"] >= 4 * MiB
    assert sent["bytes"] < 64 * KiB


def test_fifty_connections_share_a_domain_and_a_registration(sides):
    sides[0].limit_locked_memory(8 * MiB)
    sides[0].counts()
    connect(*sides, count=50)
    client = sides[0].counts()
    assert client["alloc_pd"] == 2  # one is librdmacm's own
    assert client["max_registered"] <= 1.5 * MiB

    sides[0].limit_locked_memory(-1)
    make_buffers(sides, KiB, registered=False)
    expose(sides)
    make_buffers(sides, MiB, registered=False)
    sides[1].counts()
    expose(sides)
    owner = sides[1].counts()
    assert (owner["reg_mr"], owner["bind"], owner["reg_remote"]) == (1, 50, 0)
