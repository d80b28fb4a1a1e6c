"""What Dask expects of any comm, on each transport."""

import asyncio
import contextlib
import errno
import functools
import gc
import os
import socket
import threading

import dask
import numpy as np
import pytest
from distributed.comm import (
    CommClosedError,
    connect,
    get_address_host,
    get_address_host_port,
    get_local_address_for,
    listen,
    resolve_address,
)
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import Serialized, deserialize, serialize, to_serialize

import ferrule.aio

HERE = "ferrule://127.0.0.1"
PATIENCE = 60
BEYOND_BUFFERING = 80 << 20


def configured(**options):
    return dask.config.set({f"distributed.comm.ferrule.{key}": options[key] for key in options})


@pytest.fixture(autouse=True, params=["shm", "tcp"])
def transport(request):
    with configured(transports=[request.param]):
        yield request.param


def in_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), PATIENCE))

    return run


@contextlib.asynccontextmanager
async def comm_pair(address=HERE, **arguments):
    accepted = asyncio.Queue()
    async with listen(address, accepted.put, **arguments) as listener:
        client = await connect(listener.contact_address, **arguments)
        server = await accepted.get()
    try:
        yield client, server
    finally:
        client.abort()
        server.abort()


async def echo(comm):
    with contextlib.suppress(CommClosedError):
        while True:
            await comm.write(await comm.read())


async def echoed(address, message):
    comm = await connect(address)
    await comm.write(message)
    reply = await comm.read()
    await comm.close()
    return reply


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_addresses_are_understood():
    assert get_address_host("ferrule://[::1]:5") == "::1"
    assert get_address_host_port("ferrule://127.0.0.1:5") == ("127.0.0.1", 5)
    assert resolve_address("ferrule://localhost:5") == "ferrule://127.0.0.1:5"
    assert get_local_address_for("ferrule://127.0.0.1:5") == HERE


@pytest.mark.parametrize("address", [HERE, "ferrule://[::1]"])
@in_loop
async def test_both_ends_agree_on_addresses_and_transport(address, transport):
    async with comm_pair(address, unknown_argument=1) as (client, server):
        assert client.peer_address == server.local_address
        assert client.local_address == server.peer_address
        assert client.peer_address.startswith(address + ":")
        assert client.local_address in repr(server)
        assert client.extra_info == server.extra_info == {"transport": transport}
        assert client.handshake_options == server.handshake_options != {}


@pytest.mark.parametrize("address", ["ferrule://", "ferrule://:0", "ferrule://0.0.0.0"])
@in_loop
async def test_listener_on_every_interface_has_a_concrete_contact_address(address):
    async with listen(address, echo, default_host="127.0.0.2") as listener:
        host, port = get_address_host_port(listener.listen_address)
        assert host == "0.0.0.0"
        assert listener.contact_address == f"{listener.prefix}127.0.0.2:{port}"
        assert await echoed(listener.contact_address, 1) == 1


@in_loop
async def test_many_clients_get_their_own_replies():
    async with listen(HERE, echo) as listener:
        replies = await asyncio.gather(*(echoed(listener.contact_address, n) for n in range(100)))
    assert replies == list(range(100))


@in_loop
async def test_many_listeners_get_their_own_ports():
    listeners = [await listen(HERE, echo) for _ in range(100)]
    assert len({listener.contact_address for listener in listeners}) == 100
    for listener in listeners:
        listener.stop()


@in_loop
async def test_loops_in_other_threads_share_the_backend():
    async with listen(HERE, echo) as listener:
        address = listener.contact_address
        calls = [asyncio.to_thread(asyncio.run, echoed(address, n)) for n in range(4)]
        assert await asyncio.gather(*calls) == [0, 1, 2, 3]


@in_loop
async def test_busy_port_keeps_its_errno_and_is_free_after_stop():
    async with listen(HERE, echo) as listener:
        address = listener.listen_address
        with pytest.raises(OSError) as caught:
            await listen(address, echo)
        assert caught.value.errno == errno.EADDRINUSE
    async with listen(address, echo):
        assert await echoed(address, 1) == 1


@in_loop
async def test_connect_retries_until_its_timeout():
    with pytest.raises(OSError, match="Timed out") as caught:
        await connect(f"{HERE}:1", timeout=0.2)
    assert isinstance(caught.value.__cause__, CommClosedError | TimeoutError)
    connecting = asyncio.create_task(echoed(f"{HERE}:4000", "late"))
    await asyncio.sleep(0.05)
    async with listen(f"{HERE}:4000", echo):
        assert await connecting == "late"


@in_loop
async def test_handler_sees_only_clients_that_finish_the_handshake():
    handled = []
    async with listen(HERE, handled.append) as listener:
        place = get_address_host_port(listener.contact_address)
        socket.create_connection(place).close()
        with pytest.raises(ferrule.Rejected):
            await ferrule.aio.connect(place)
        async with await ferrule.aio.connect(place, private_data=b"dask 1") as garbled:
            await garbled.recv()
            await garbled.send(b"\x01")
            with pytest.raises(ferrule.PeerLost):
                await garbled.recv()
        async with await ferrule.aio.connect(place, private_data=b"dask 1"):
            comm = await connect(listener.contact_address)  # not held up by the silent one
        await until(lambda: handled)
        assert [server.peer_address for server in handled] == [comm.local_address]


@in_loop
async def test_stopping_ends_comms_that_are_in_their_handshake():
    listener = await listen(HERE, echo)
    place = get_address_host_port(listener.contact_address)
    async with await ferrule.aio.connect(place, private_data=b"dask 1") as silent:
        await silent.recv()
        listener.stop()
        listener.abort_handshaking_comms()
        with pytest.raises(ferrule.PeerLost):
            await silent.recv()


@in_loop
async def test_failing_handler_ends_only_its_own_comm():
    async def divide(comm):
        await comm.write(6 // await comm.read())

    async with listen(HERE, divide) as listener:
        with pytest.raises(CommClosedError):
            await echoed(listener.contact_address, 0)
        assert await echoed(listener.contact_address, 2) == 3


@pytest.mark.parametrize("ending", ["close", "abort"])
@in_loop
async def test_every_call_fails_on_both_ends_once_one_has_ended(ending):
    async with comm_pair() as comms:
        reads = [asyncio.create_task(comm.read()) for comm in comms]
        await asyncio.sleep(0)
        assert not any("closed" in repr(comm) for comm in comms)
        await comms[0].close() if ending == "close" else comms[0].abort()
        for comm, read in zip(comms, reads, strict=True):
            for call in (read, comm.read(), comm.write({})):
                with pytest.raises(CommClosedError):
                    await call
            assert "closed" in repr(comm)
            await comm.close()


@pytest.mark.parametrize("ending", ["close", "abort"])
@in_loop
async def test_idle_comm_notices_that_its_peer_has_gone(ending):
    async with comm_pair() as (client, server):
        await server.close() if ending == "close" else server.abort()
        await until(client.closed)
        with pytest.raises(CommClosedError):
            await client.write({})


@in_loop
async def test_dropped_comm_closes():
    async with listen(HERE, lambda comm: None) as listener:
        comm = await connect(listener.contact_address)
        await until(lambda: gc.collect() >= 0 and comm.closed())
        with pytest.raises(CommClosedError):
            await comm.read()


@in_loop
async def test_comm_stays_open_until_its_last_message_is_read():
    async with comm_pair() as (client, server):
        for number in range(3):
            await client.write(number)
        await client.close()
        got = []
        while not server.closed():
            got.append(await server.read())
        assert got == [0, 1, 2]


@in_loop
async def test_write_never_waits_for_the_reader_and_close_delivers():
    array = np.arange(BEYOND_BUFFERING // 8)
    async with comm_pair() as (client, server):
        for comm in (client, server):
            assert array.nbytes < await comm.write(to_serialize(array)) < array.nbytes + 1000
        assert np.array_equal(await client.read(), array)
        closing = asyncio.create_task(client.close())
        assert np.array_equal(await server.read(), array)
        await closing


@in_loop
async def test_cancelled_read_aborts():
    async with comm_pair() as (client, server):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.read(), 0.01)
        assert client.closed()
        with pytest.raises(CommClosedError):
            await server.read()


@pytest.mark.parametrize("size", [10, 4 << 20])
@pytest.mark.parametrize("deserializes", [True, False])
@in_loop
async def test_payloads_are_deserialized_only_if_asked(deserializes, size):
    data = os.urandom(size)
    message = {"plain": data, "lazy": to_serialize(data), "ready": Serialized(*serialize(data))}
    async with comm_pair(deserialize=deserializes) as (client, server):
        for writer, reader in ((client, server), (server, client)):
            await writer.write(message)
            message = await reader.read()
            assert message["plain"] == data
            for value in (message["lazy"], message["ready"]):
                assert isinstance(value, bytes if deserializes else Serialized)
                assert (value if deserializes else deserialize(value.header, value.frames)) == data


@in_loop
async def test_arrays_arrive_writable_aligned_and_in_memory_of_their_own():
    def owner(array):
        while not isinstance(array, bytearray):
            array = array.obj if isinstance(array, memoryview) else array.base
        return array

    arrays = [np.arange(size) for size in (*range(1, 2000), 1 << 20)]
    async with comm_pair() as (client, server):
        await client.write([to_serialize(array) for array in arrays])
        for got, array in zip(await server.read(), arrays, strict=True):
            assert np.array_equal(got, array)
            assert got.flags.writeable and got.flags.aligned
            assert len(owner(got)) == array.nbytes


@in_loop
async def test_compressed_shards_are_joined_again():
    array = np.zeros(1 << 20)
    with dask.config.set({"distributed.comm.shard": "1 MiB"}):
        async with comm_pair() as (client, server):
            client.handshake_options["compression"] = "zlib"
            assert await client.write(to_serialize(array)) < array.nbytes / 10
            assert np.array_equal(await server.read(), array)


def raise_end_of_file():
    raise EOFError


class Truncated:
    def __reduce__(self):
        return raise_end_of_file, ()


@in_loop
async def test_truncated_payload_closes_the_comm():
    async with comm_pair() as (client, server):
        await client.write(to_serialize(Truncated()))
        for comm in (server, client):
            with pytest.raises(CommClosedError):
                await comm.read()


@in_loop
async def test_unserializable_message_leaves_the_comm_usable():
    async with comm_pair() as (client, server):
        with pytest.raises(TypeError):
            await client.write(to_serialize(threading.Lock()), on_error="raise")
        await client.write("next")
        assert await server.read() == "next"


@in_loop
async def test_required_encryption_is_refused_without_certificates_or_a_secret():
    with pytest.raises(RuntimeError, match="encryption"):
        listen(HERE, echo, require_encryption=True)
    with pytest.raises(RuntimeError, match="encryption"):
        await connect(f"{HERE}:1", require_encryption=True)


@in_loop
async def test_secret_meets_required_encryption_which_overrides_encrypt_false():
    with configured(secret="word", encrypt=False):
        async with comm_pair(require_encryption=True) as (client, _):
            assert client._connection.encrypted
        async with comm_pair() as (client, _):
            assert client._connection.encrypted == (client.extra_info["transport"] == "shm")


@in_loop
async def test_secret_comes_from_the_config_and_a_wrong_one_is_not_retried():
    with configured(secret="right"):
        listener = await listen(HERE, echo)
        assert await echoed(listener.contact_address, 1) == 1
    for secret in ("wrong", None):
        with configured(secret=secret), pytest.raises(FatalCommClosedError, match="secret"):
            await connect(listener.contact_address)


@in_loop
async def test_transports_may_be_one_string_and_a_misspelt_option_is_refused():
    with configured(transports="tcp, shm"):
        async with comm_pair() as (client, _):
            assert client.extra_info == {"transport": "tcp"}
    with configured(secrit="x"), pytest.raises(ValueError, match="secrit"):
        listen(HERE, echo)


@pytest.mark.parametrize("text", ["1234", "0", "007", "1_000", "12e345", "0x1f", "1,2", "True"])
@in_loop
async def test_secret_in_the_environment_is_taken_as_written(text, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__FERRULE__SECRET", text)
    with configured(**dask.config.collect_env()["distributed"]["comm"]["ferrule"]):
        listener = await listen(HERE, echo)
    with configured(secret=text):
        assert await echoed(listener.contact_address, 1) == 1
    listener.stop()


@in_loop
async def test_ferrule_secret_holds_unless_the_config_says_otherwise(monkeypatch):
    monkeypatch.setenv("FERRULE_SECRET", "1234")
    async with listen(HERE, echo) as listener:
        assert await echoed(listener.contact_address, 1) == 1
        with configured(secret=1234):
            assert await echoed(listener.contact_address, 1) == 1
        with configured(secret=False), pytest.raises(FatalCommClosedError, match="no secret"):
            await connect(listener.contact_address)


@pytest.mark.parametrize("host", ["", "0.0.0.0", "[::]", "[::1]"])
@in_loop
async def test_listens_on_the_families_that_tcp_does(host):
    async def reach(scheme):
        async with listen(f"{scheme}://{host}:0", echo) as listener:
            named, port = get_address_host_port(listener.listen_address)
            answers = []
            for family, loopback in (socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"):
                with socket.socket(family) as sock:
                    answers.append(sock.connect_ex((loopback, port)))
            return named, answers

    assert await reach("ferrule") == await reach("tcp")


@in_loop
async def test_frame_in_fortran_order_arrives_as_it_lies_in_memory():
    array = np.asfortranarray(np.arange(60_000).reshape(200, 300))
    async with comm_pair(deserialize=False) as (client, server):
        await client.write({"raw": Serialized({}, [memoryview(array)])})
        [frame] = (await server.read())["raw"].frames
        assert bytes(frame) == array.tobytes("F")
