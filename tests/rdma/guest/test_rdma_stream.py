"""ferrule's own connections over RDMA: what the contract of every transport does not reach."""

import asyncio
import gc
import json
import os
import signal
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import ferrule
import ferrule.aio
from ferrule._protocol.rdma_headers import FerruleHeader
from ferrule._transports import rdma
from ferrule.compat import verbs
from tests.rdma.guest.by_hand import NOTE, say_hello, slot
from tests.rdma.guest.support import (
    PATIENCE,
    PLAIN,
    PROVIDER,
    A,
    B,
    await_rails,
    connect_to,
    eventually,
    kernel_resources,
    locked_memory_limit,
    netem,
    output_of,
    pair,
    program,
    shell,
    spare_device,
)


def transfer(sender, receiver, size):
    message = os.urandom(min(size, 65521)) * (size // 65521 + 1)
    sent = sender.isend(memoryview(message)[:size])
    assert receiver.recv(timeout=PATIENCE) == message[:size]
    sent.wait(timeout=PATIENCE)


@pytest.mark.parametrize(
    ("address", "options"), [(f"rdma://{A}:0", {}), (f"{A}:0", {"transports": ["rdma"]})]
)
def test_sizes_around_every_boundary_arrive_whole(address, options):
    sizes = [0, *(edge + step for edge in (48, 200, 4075) for step in (-1, 0, 1))]
    with pair(address, **options) as (client, server):
        for size in [*sizes, 65535, 65536, 131073, 3_000_001]:
            transfer(client, server, size)
            transfer(server, client, size)
        assert (client.transport, server.stats()["slow_path"]) == ("rdma", None)


def test_copied_messages_register_no_memory():
    parts = [os.urandom(size) for size in (100_000, 9, 70_000, 0, 500_000, 65_535, 131_072)]
    with pair() as (client, server), locked_memory_limit(8192):
        before = kernel_resources()
        transfer(client, server, 500_000)
        client.send_parts(parts, timeout=PATIENCE)
        assert server.recv_parts(timeout=PATIENCE) == parts
        assert kernel_resources() == before
        assert server.stats()["slow_path"] is client.stats()["slow_path"] is None


def get_whole(owner, reader, size):
    memory, into = os.urandom(size), bytearray(size)
    region = owner.expose(memory)
    await_rails(owner, reader)
    owner.send(region.key)
    reader.get(reader.recv(timeout=PATIENCE), into, timeout=PATIENCE)
    assert into == memory


@pytest.mark.provider("rxe")  # Soft-iWARP's TCP learns a queue's length by overrunning it
@pytest.mark.parametrize("move", [transfer, get_whole])
def test_large_read_does_not_overrun_a_short_queue_on_its_way(move):
    with pair() as (client, server), netem("delay 100ms limit 250", "veth0"):
        move(server, client, 2_000_000)  # too little for a second rail
        [queue] = json.loads(shell("tc -s -j qdisc show dev veth0"))
    assert queue["bytes"] > 2_000_000
    assert queue["drops"] == 0


def test_software_device_is_passed_over_unless_it_is_demanded():
    with pair(f"{A}:0", transports=["rdma", "tcp"]) as (client, _):
        assert client.transport == "tcp"
        assert "in software" in client.stats()["passed_over"]["rdma"]
    with ferrule.listen(f"{A}:0") as listener:
        client, server = connect_to(listener, transports=["rdma"])
    with client, server:
        assert client.transport == "rdma"


def test_rdma_address_on_an_interface_without_a_device_is_refused():
    with pytest.raises(ferrule.TransportUnavailable, match="no RDMA device has the address"):
        ferrule.listen(f"rdma://{PLAIN}:0")


def test_devices_lists_ports_and_abilities():
    first, _ = rdma.devices()
    assert (first["name"], first["software"]) == (f"{PROVIDER}0", True)
    assert first["ports"][0]["state"] == "active"
    assert (first["abilities"]["sidr"], first["abilities"]["xrc"]) == (PROVIDER == "rxe", False)


def test_client_waits_for_room_in_the_backlog():
    with ferrule.listen(f"rdma://{A}:0", backlog=1) as listener, ThreadPoolExecutor() as pool:
        dials = [pool.submit(ferrule.connect, listener.address) for _ in range(3)]
        time.sleep(0.5)
        servers = [listener.accept(timeout=PATIENCE) for _ in dials]
        for connection in [*servers, *(dial.result() for dial in dials)]:
            connection.abort()


def test_ipv6_works_with_both_handshakes():
    host = "2001:db8::1"
    shell(f"ip address add {host}/64 dev veth0 nodad")
    try:
        for scheme in ("rdma://", ""):
            with ferrule.listen(f"{scheme}[{host}]:0") as listener:
                client, server = connect_to(listener, source=host, transports=["rdma"])
            with client, server:
                transfer(client, server, 100_000)
                assert server.peer_address.host == host
    finally:
        shell(f"ip address delete {host}/64 dev veth0")


def test_port_can_be_bound_again_while_its_connections_live():
    with pair() as (client, server):
        ferrule.listen(client.peer_address).close()
        transfer(client, server, 10)


def test_foreign_program_never_reaches_the_application():
    with ferrule.listen(f"rdma://{A}:0") as listener:
        with pytest.raises(ferrule.Rejected):
            verbs.connect(listener.address, private_data=b"hello, anybody there?")
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)


HELLO = "a proper one"


@pytest.mark.parametrize(
    ("slots", "complaint"),
    [
        ([slot(b"short")], "hello"),
        ([slot(struct.pack("<IIQI", 16, 3, 0, 0))], "hello"),
        ([HELLO, b"\0"], "header claims"),
        ([HELLO, slot(b"abc", length=4000)], "header claims"),
        ([HELLO, slot(credits=1001)], "never owed"),
        ([HELLO, slot(bytes(201), NOTE)], "too long"),
    ],
)
def test_bad_slot_ends_that_connection_alone(slots, complaint):
    with ThreadPoolExecutor() as pool, ferrule.listen(f"rdma://{A}:0") as listener:
        client, server = connect_to(listener)
        victim = pool.submit(lambda: listener.next_request().accept().recv(timeout=PATIENCE))
        header = FerruleHeader(9, 9).pack(b"")
        with verbs.connect(listener.address, private_data=header) as faulty, ExitStack() as stack:
            for contents in slots:
                if contents is HELLO:
                    say_hello(faulty, stack)
                    faulty.recv(timeout=PATIENCE)
                else:
                    faulty.send(contents)
            with pytest.raises(ferrule.ProtocolError, match=complaint):
                victim.result()
        with client, server:
            transfer(client, server, 10)


def test_late_hello_is_waited_for_and_a_missing_one_is_not():
    header = FerruleHeader(9, 9).pack(b"")
    with ThreadPoolExecutor() as pool, verbs.listen((A, 0)) as listener:
        dial = pool.submit(ferrule.connect, f"rdma://{listener.address}")
        with listener.next_request(timeout=PATIENCE).accept(header) as slow, ExitStack() as stack:
            slow.recv(timeout=PATIENCE)
            time.sleep(0.6)
            say_hello(slow, stack)
            dial.result().abort()
        dial = pool.submit(ferrule.connect, f"rdma://{listener.address}", handshake_timeout=0.1)
        silent = listener.next_request(timeout=PATIENCE).accept(header)
        with silent, pytest.raises(ferrule.PeerLost, match="sent no hello"):
            dial.result()


def test_low_locked_memory_limit_gives_the_limit_the_need_and_the_remedy():
    with (
        ferrule.listen(f"rdma://{A}:0") as listener,
        locked_memory_limit(8192),
        pytest.raises(ferrule.TransportUnavailable, match=r"20480 bytes.*is 8192.*ulimit -l"),
    ):
        ferrule.connect(listener.address)


@pytest.mark.parametrize("has_rail", [False, True])
def test_region_is_served_through_the_stream_when_locked_memory_is_short(has_rail):
    memory, into = os.urandom(500_000), bytearray(500_000)
    with pair() as (client, server):
        if has_rail:
            get_whole(client, server, 10)
        with locked_memory_limit(8192), client.expose(memory) as region:
            eventually(lambda: "locked-memory limit" in (client.stats()["slow_path"] or ""))
            server.get(region.key, into, timeout=PATIENCE)
        assert into == memory


def test_two_hundred_ends_and_a_large_message_fit_in_the_usual_limit():
    async def main():
        async with await ferrule.aio.listen(f"rdma://{A}:0") as listener:
            return [
                await asyncio.gather(ferrule.aio.connect(listener.address), listener.accept())
                for _ in range(100)
            ]

    async def exchange():
        pairs = await main()
        client, server = pairs[-1]
        for message in (os.urandom(30_000), os.urandom(1000) * 3000):
            assert (await asyncio.gather(client.send(message), server.recv()))[1] == message
        assert server.stats()["slow_path"] is client.stats()["slow_path"] is None
        for ends in pairs:
            await asyncio.gather(*(end.abort() for end in ends))

    with locked_memory_limit(8 << 20):
        asyncio.run(exchange())


ECHO = """
import sys, ferrule
connection = ferrule.connect(sys.argv[1], source=sys.argv[2])
while True:
    connection.send(connection.recv())
"""


def test_stopped_peer_is_alive_and_a_killed_one_is_lost():
    with (
        ferrule.listen(f"rdma://{A}:0", peer_timeout=1) as listener,
        program(sys.executable, "-c", ECHO, listener.address, B) as peer,
    ):
        connection = listener.accept(timeout=PATIENCE)
        connection.send(b"started")
        connection.recv(timeout=PATIENCE)
        peer.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            connection.recv(timeout=2.5)
        peer.kill()
        with pytest.raises(ferrule.PeerLost):
            connection.recv(timeout=PATIENCE)


def test_unreachable_host_is_noticed():
    with pair(peer_timeout=2) as (client, server), netem("loss 100%", "veth0", "veth1"):
        for connection in (client, server):
            with pytest.raises(ferrule.PeerLost, match="has not answered"):
                connection.recv(timeout=PATIENCE)


def test_removed_device_ends_its_connections_and_the_removal_finishes():
    with pair() as bystanders, spare_device() as (name, host):
        listener = ferrule.listen(f"rdma://{host}:0")
        ends = connect_to(listener, source=host)
        ends[0].send(b"before")
        ends[0].flush(timeout=PATIENCE)
        shell(f"rdma link delete {name}")
        assert name not in shell("rdma link")
        with pytest.raises(ferrule.Closed, match="device was removed"):
            listener.next_request(timeout=PATIENCE)
        for end in ends:
            with pytest.raises(ferrule.PeerLost):
                while end.recv(timeout=PATIENCE) == b"before":
                    pass
        transfer(*bystanders, 100_000)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_makes_its_own_connections_and_harms_none():
    with pair() as ends, ferrule.listen(f"rdma://{A}:0") as listener:
        if not (child := os.fork()):
            try:
                with ferrule.connect(listener.address, source=B) as connection:
                    connection.send(bytes(200_000))
                os._exit(0)
            finally:
                os._exit(1)
        with listener.accept(timeout=PATIENCE) as connection:
            assert connection.recv(timeout=PATIENCE) == bytes(200_000)
        assert os.waitpid(child, 0)[1] == 0
        transfer(*ends, 200_000)


def test_change_of_user_ends_the_listener_with_that_cause():
    script = """
import os, sys, ferrule
listener = ferrule.listen(sys.argv[1])
os.seteuid(65534)
print(listener.address, flush=True)
try:
    listener.next_request()
except ferrule.Closed as error:
    print(error, flush=True)
"""
    with program(sys.executable, "-c", script, f"rdma://{A}:0") as server:
        with pytest.raises(ferrule.PeerLost):
            ferrule.connect(server.stdout.readline(), timeout=PATIENCE)
        assert "changes its user" in output_of(server)


@pytest.mark.timeout(10 * PATIENCE)
def test_two_hundred_cycles_leave_nothing_behind():
    async def cycle(listener, kind):
        dial = asyncio.create_task(ferrule.aio.connect(listener.address, source=B))
        request = await listener.next_request()
        if kind == "close":
            server, client = await asyncio.gather(request.accept(), dial)
            await asyncio.gather(client.close(), server.close())
        elif kind == "abandon":
            dial.cancel()
            await asyncio.wait([dial])
            with pytest.raises(ferrule.PeerLost):
                await request.accept()
        else:
            if kind == "reject":
                request.reject()
            del request
            with pytest.raises(ferrule.Rejected):
                await dial

    async def main(count):
        async with await ferrule.aio.listen(f"rdma://{A}:0") as listener:
            for kind in ["close", "reject", "abandon", "drop"] * (count // 4):
                await cycle(listener, kind)

    def holdings():
        gc.collect()
        return {**kernel_resources(), "descriptors": len(os.listdir("/proc/self/fd"))}

    asyncio.run(main(4))
    before = holdings()
    asyncio.run(main(200))
    eventually(lambda: all(count <= before[kind] for kind, count in holdings().items()))
    eventually(lambda: kernel_resources()["mr"] == 0)
