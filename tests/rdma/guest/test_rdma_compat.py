"""`compat.verbs`, `compat.libfabric` and `compat.ucx`, with ferrule at both ends."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._transports.rdma import rdmacm
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.rdmacm import Event, State
from ferrule.compat import libfabric, ucx, verbs
from ferrule.compat.libfabric import aio as libfabric_aio
from ferrule.compat.verbs import aio as verbs_aio
from tests.rdma.guest.support import (
    PATIENCE,
    PROVIDER,
    A,
    B,
    eventually,
    kernel_resources,
    overflowing_network,
    shell,
    spare_device,
)


@contextlib.contextmanager
def pair(module=verbs, server_options=None, **options):
    server_options = server_options or options
    with ThreadPoolExecutor() as pool, module.listen((A, 0), **server_options) as listener:
        accepted = pool.submit(listener.accept)
        client = module.connect(listener.address, source=B, **options)
        server = accepted.result(PATIENCE)
    with client, server:
        yield client, server


@pytest.mark.parametrize("module", [verbs, libfabric])
def test_messages_of_every_size_keep_their_bounds(module):
    with pair(module) as (client, server):
        for size in (0, 1, 1024, 1025, 65536):
            message = os.urandom(size)
            client.send(message)
            server.send(server.recv(timeout=PATIENCE))
            assert client.recv(timeout=PATIENCE) == message
        assert (client.transport, client.device) == ("rdma", (f"{PROVIDER}1", 1))
        assert client.local_address == server.peer_address


def test_timeout_or_small_buffer_loses_nothing():
    with pair() as (client, server):
        with pytest.raises(TimeoutError):
            server.recv(timeout=0)
        client.send(memoryview(b"l-a-t-e")[::2])
        with pytest.raises(ferrule.BufferTooSmall) as caught:
            server.recv_into(bytearray(3), timeout=PATIENCE)
        buffer = bytearray(caught.value.size)
        assert (server.recv_into(buffer, timeout=PATIENCE), buffer) == (4, b"late")


def test_close_delivers_and_the_peer_reads_on_to_the_end():
    with pair() as (client, server):
        for number in range(10):
            client.send(bytes([number]) * 5000)
        client.close()
        eventually(lambda: server.closed)
        assert [server.recv()[0] for _ in range(10)] == list(range(10))
        for call in (server.recv, client.recv, lambda: server.send(b"")):
            with pytest.raises(ferrule.Closed):
                call()


@pytest.mark.provider("rxe")
def test_receiver_that_does_not_read_holds_up_the_sender():
    with pair(max_buffered=0, receive_depth=2) as (client, server):
        sent = 0
        with pytest.raises(TimeoutError):
            while sent < 100:
                client.send(bytes([sent]), timeout=1)
                sent += 1
        client_reads = [server.recv(timeout=PATIENCE)[0] for _ in range(sent)]
        client.send(b"after the one that timed out")
        assert client_reads == list(range(sent))
        assert server.recv(timeout=PATIENCE).startswith(b"after")


def test_message_larger_than_the_receives_says_what_to_raise():
    with pair(max_message_size=100) as (client, server):
        client.send(bytes(101))
        with pytest.raises(ferrule.ProtocolError, match=r"more than 100 bytes.*max_message_size"):
            server.recv(timeout=PATIENCE)
        client.abort()


@pytest.mark.parametrize("size", [1, 5000, 1_200_000])
def test_remote_memory_is_read_and_written_by_address_and_key(size):
    memory, into, data = bytearray(os.urandom(size + 2)), bytearray(size), os.urandom(size)
    with pair() as (client, server), server.register(memory, writable=True) as region:
        client.read(region.address + 1, region.key, into)
        assert into == memory[1:-1]
        expected = memory[:1] + data + memory[-1:]
        client.write(region.address + 1, region.key, data)
        client.send(b"written")
        server.recv(timeout=PATIENCE)
        assert memory == expected
    memory.clear()  # which a buffer that is still held would refuse


def test_read_has_every_byte_or_fails_when_the_network_queue_overflows():
    def is_right_or_fails(reader, region):
        with contextlib.suppress(ferrule.PeerLost, ferrule.Closed):
            reader.read(region.address, region.key, into := bytearray(len(data)), timeout=PATIENCE)
            return into == data
        return True

    data = os.urandom(64 << 10)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(48) as pool:
        ends = [stack.enter_context(pair()) for _ in range(8)]
        targets = [(reader, owner.register(data)) for reader, owner in ends]
        with overflowing_network():
            reads = [pool.submit(is_right_or_fails, *target) for target in targets * 6]
            time.sleep(2)
        assert all(read.result() for read in reads)


@pytest.mark.parametrize("mistake", ["closed", "read-only", "out of bounds"])
def test_refused_access_touches_nothing_and_ends_the_connection(mistake):
    memory = bytearray(b"private")
    with pair() as (client, server):
        region = server.register(memoryview(memory)[:4], writable=mistake != "read-only")
        if mistake == "closed":
            region.close()
        with pytest.raises(ferrule.Error):
            client.write(region.address, region.key, b"x" * (5 if "bounds" in mistake else 4))
            client.recv(timeout=PATIENCE)  # on iWARP a write completes before it arrives
        assert client.closed and memory == b"private"


def test_shared_receive_queue_serves_several_connections_and_outlives_each():
    shared = {"shared_receive_queue": True, "receive_depth": 4}
    with pair(libfabric, shared) as (client, server):
        for _ in range(6):
            with pair(libfabric, shared) as (other_client, other_server):
                other_client.send(b"other")
                client.send(b"first")
                assert other_server.recv(timeout=PATIENCE) == b"other"
                assert server.recv(timeout=PATIENCE) == b"first"
        with pair(libfabric, shared):
            assert kernel_resources()["srq"] == 1
    assert kernel_resources()["srq"] == 0


@pytest.mark.provider("rxe")  # iWARP carries only the read depths
class TestParameters:
    def test_libfabric_asks_for_the_most_and_says_when_it_shares_receives(self):
        with pair(libfabric, {"receive_depth": 2}, shared_receive_queue=True) as (client, server):
            assert server.peer_parameters[:6] == (128, 128, 1, 7, 7, 1)
            assert client.peer_parameters.srq == 0

    def test_verbs_sends_what_it_is_given(self):
        given = {"responder_resources": 3, "initiator_depth": 2, "flow_control": False}
        with pair(**given, retry_count=5, rnr_retry_count=4) as (_, server):
            assert server.peer_parameters[:6] == (2, 3, 0, 5, 4, 0)

    def test_server_offers_no_deeper_reads_than_the_client_asked_for(self):
        with pair(verbs, {"retry_count": 7}, responder_resources=3, initiator_depth=2) as ends:
            assert ends[0].peer_parameters[:2] == (3, 2)

    def test_connection_needs_no_queue_pair(self):
        before = kernel_resources()["qp"]
        with pair(verbs, {"qp_num": 0x4321}, qp_num=0x1234) as (client, server):
            assert (server.peer_parameters.qp_num, client.peer_parameters.qp_num) == (
                0x1234,
                0x4321,
            )
            assert kernel_resources()["qp"] == before
            with pytest.raises(ferrule.Error, match="no queue pair"):
                client.send(b"")
            client.close()
            with pytest.raises(ferrule.Closed):
                server.recv(timeout=PATIENCE)


@pytest.mark.provider("siw")
def test_iwarp_says_that_it_needs_a_queue_pair():
    with verbs.listen((A, 0)) as listener, pytest.raises(ferrule.TransportUnavailable):
        verbs.connect(listener.address, qp_num=5)


def test_removed_device_is_the_cause_that_is_given():
    with spare_device() as (name, host), verbs.listen((host, 0)) as listener:
        with ThreadPoolExecutor() as pool:
            accepted = pool.submit(listener.accept, timeout=PATIENCE)
            client = verbs.connect(listener.address, source=host)
        causes = []
        shell(f"rdma link delete {name}")
        for end in (client, accepted.result()):
            with pytest.raises(ferrule.Error) as caught:
                end.recv(timeout=PATIENCE)
            causes.append(str(caught.value))
        assert any("device was removed" in cause for cause in causes)  # the other may hear it leave


def test_verbs_private_data_fills_the_fabric_and_has_no_header():
    with verbs.listen((A, 0)) as listener, ThreadPoolExecutor() as pool:
        ask, yes, no = (os.urandom(size) for size in (56, 196, 148))
        dials = [pool.submit(verbs.connect, listener.address, private_data=ask) for _ in range(2)]
        first, second = (listener.next_request(timeout=PATIENCE) for _ in dials)
        assert (first.private_data, first.device) == (ask, (f"{PROVIDER}0", 1))
        with pytest.raises(ferrule.MessageTooLarge):
            first.accept(yes + b"!")
        second.reject(no)
        with first.accept(yes):
            answers = [dial.exception() or dial.result() for dial in dials]
        assert {answer.private_data for answer in answers} == {yes, no}


def test_listener_that_never_answers_costs_only_the_timeout():
    with verbs.listen((A, 0)) as listener:
        started = time.monotonic()
        with pytest.raises(TimeoutError, match="to accept"):
            verbs.connect(listener.address, timeout=2)
        request = listener.next_request(timeout=PATIENCE)
        assert time.monotonic() - started < 9  # iWARP would give up by itself after 10 s
        with pytest.raises((ferrule.PeerLost, ferrule.Closed)):
            request.accept().recv(timeout=PATIENCE)


def test_full_backlog_refuses():
    with libfabric.listen((A, 0), backlog=1) as listener, ThreadPoolExecutor() as pool:
        dials = [pool.submit(libfabric.connect, listener.address) for _ in range(2)]
        refused = eventually(lambda: [dial for dial in dials if dial.done()])[0]
        assert isinstance(refused.exception(), ConnectionRefusedError)
        listener.accept(timeout=PATIENCE).close()


@pytest.mark.provider("rxe")
def test_client_that_sends_and_never_confirms_takes_no_shared_receive_for_good(monkeypatch):
    def only_ready_the_pair(endpoint):
        endpoint._ready_pair(-1, -1)

    shared = {"shared_receive_queue": True, "receive_depth": 2}
    with (
        pair(verbs, shared) as (client, server),
        verbs.listen((A, 0), handshake_timeout=1.5, **shared) as listener,
        ThreadPoolExecutor() as pool,
    ):
        monkeypatch.setattr(Endpoint, "confirm", only_ready_the_pair)
        monkeypatch.setitem(
            rdmacm.TRANSITIONS, (State.ACCEPTING, Event.ESTABLISHED), State.ACCEPTING
        )
        accepting = pool.submit(lambda: listener.next_request(timeout=PATIENCE).accept())
        with verbs.connect(listener.address, source=B) as silent:
            for _ in range(2):
                silent.send(b"early")
            assert "did not confirm" in str(accepting.exception(PATIENCE))
        client.send(b"still served")
        assert server.recv(timeout=10) == b"still served"


def test_ucx_handshake_works_on_any_device():
    with ucx.listen(f"rdma://{A}:0") as listener, ThreadPoolExecutor() as pool:

        def answer():
            request = listener.next_request(timeout=PATIENCE)
            assert request.device == (f"{PROVIDER}0", 1)
            return request.accept(b"yes")

        accepted = pool.submit(answer)
        with ucx.connect(listener.address, private_data=b"hi") as client:
            server = accepted.result()
            assert (client.private_data, server.private_data) == (b"yes", b"hi")
        server.wait_closed(timeout=PATIENCE)


@pytest.mark.parametrize("module", [verbs_aio, libfabric_aio])
def test_asyncio_has_the_same_calls(module):
    async def main():
        async with await module.listen((A, 0)) as listener:
            dial = asyncio.create_task(module.connect(listener.address, private_data=b"hi"))
            request = await anext(listener)
            assert request.peer_fabric_address.form == "ethernet"
            async with await request.accept() as server, await dial as client:
                cancelled = asyncio.create_task(server.recv())
                await asyncio.sleep(0)
                cancelled.cancel()
                await client.send(b"ping")
                buffer = bytearray(4)
                assert (await server.recv_into(buffer), buffer) == (4, b"ping")
                if module is verbs_aio:
                    async with await server.register(buffer, writable=True) as region:
                        await client.write(region.address, region.key, b"pong")
                        await client.read(region.address, region.key, back := bytearray(4))
                    assert back == buffer == b"pong"
                await client.abort()
                with pytest.raises(ferrule.Closed):
                    await server.recv()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
