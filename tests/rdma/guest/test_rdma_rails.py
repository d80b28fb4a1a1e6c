"""Zero-copy transfers when things go well, and when rails, adapters or locked memory give out."""

import contextlib
import logging
import mmap

import pytest

import ferrule
from ferrule._runtime.reactor import get_reactor
from ferrule._runtime.tasks import sleep
from ferrule._transports.rdma import passing, sysfs, upgrade
from tests.contract.fronts import outcome, payload
from tests.rdma.guest.support import (
    PATIENCE,
    PLAIN,
    PROVIDER,
    A,
    await_rails,
    bytes_through,
    call,
    connect_to,
    eventually,
    kernel_resources,
    locked_memory_limit,
    netem,
    pair,
    without_windows,
)

KiB, MiB = 1 << 10, 1 << 20
LENDS_REGISTERED = PROVIDER == "rxe"
LENT = 300 * KiB if LENDS_REGISTERED else 4 * MiB  # the size of a message that is lent


def lendable(stack, size=LENT, seed=0):
    memory = bytearray(payload(size, seed))
    if LENDS_REGISTERED:
        stack.enter_context(ferrule.register(memory))
    return memory


def shared(owner, reader, memory, rails=1):
    """The key of a writable region, once the rails are there."""
    region = owner.expose(memory, writable=True)
    owner.send(region.key)
    key = reader.recv(timeout=PATIENCE)
    await_rails(owner, reader, count=rails)
    return region, key


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def ends(stack):
    client, server = stack.enter_context(pair())
    shared(client, server, bytearray(1))[0].close()
    return client, server


def test_lent_messages_of_one_tag_keep_their_order_among_others(ends, stack):
    sender, receiver = ends
    lent = [lendable(stack, seed=seed) for seed in range(3)]
    messages = [lent[0], lent[1], b"small", lent[2], payload(100 * KiB, 7), lent[0]]
    targets = [bytearray(len(message)) for message in messages]
    stack.enter_context(ferrule.register(targets[::2]))
    receives = [receiver.irecv_into(target) for target in targets[:4]]
    for send in [sender.isend(message) for message in messages]:
        send.wait(timeout=PATIENCE)
    for receive in receives + [receiver.irecv_into(target) for target in targets[4:]]:
        receive.wait(timeout=PATIENCE)
    assert targets == messages


def test_message_in_parts_arrives_from_memory_that_is_partly_registered(ends, stack):
    sender, receiver = ends
    whole = memoryview(lendable(stack, 6 * MiB))
    parts = [whole[3 * MiB :], b"loose" * 1000, whole[: 3 * MiB + 5], whole[7:90_000]]
    sender.send_parts(parts, timeout=PATIENCE)
    assert receiver.recv_parts(timeout=PATIENCE) == parts


def test_receive_that_is_cancelled_in_mid_read_leaves_its_buffer_alone(ends, stack):
    sender, receiver = ends
    message, target = lendable(stack, 4 * MiB), bytearray(4 * MiB)
    with netem("delay 50ms", "veth0"):
        receive, send = receiver.irecv_into(target), sender.isend(message)
        eventually(lambda: target[:64] == message[:64])
        assert receive.cancel()
        target[:] = bytes(len(target))
    assert receiver.recv(timeout=PATIENCE) == message
    send.wait(timeout=PATIENCE)
    assert not any(memoryview(target)[::512])


def test_closed_region_is_denied_and_the_others_are_opened_on_a_new_rail(ends):
    owner, reader = ends
    memory, into = bytearray(payload(KiB)), bytearray(KiB)
    (_kept, kept_key), (closed, closed_key) = (shared(owner, reader, memory) for _ in range(2))
    with netem("delay 100ms", "veth0"):  # so that the read is late
        get = reader.iget(closed_key, into)
        closed.close()
        assert outcome(get.wait, timeout=PATIENCE) == "AccessDenied"
    assert not any(into)
    eventually(lambda: reader.stats()["slow_path"] is None and reader.stats()["adapters"])
    reader.get(kept_key, into, timeout=PATIENCE)
    assert into == memory


@pytest.mark.parametrize("windows", [True, False] if PROVIDER == "rxe" else [False])
def test_blocks_of_several_buffers_move_both_ways(windows, stack):
    if not windows:
        stack.enter_context(without_windows())
    owner, reader = stack.enter_context(pair())
    buffers = [bytearray(payload(200 * KiB, seed)) for seed in range(3)]
    whole, pool = b"".join(buffers), bytearray(600 * KiB)
    stack.enter_context(ferrule.register([buffers[1], memoryview(pool)[: 100 * KiB]]))
    _region, key = shared(owner, reader, buffers)
    offsets, size = range(597 * KiB, -1, -3 * KiB), 3 * KiB
    reader.get_many(key, offsets, size, into=pool, timeout=PATIENCE)
    assert pool == b"".join(whole[at : at + size] for at in offsets)
    reader.put(key, pool, timeout=PATIENCE)
    assert b"".join(buffers) == pool
    assert ("no memory windows" in (reader.stats()["slow_path"] or "")) == (not windows)


def test_large_region_is_striped_over_two_adapters_and_outlives_one(ends):
    owner, reader = ends
    memory, into = bytearray(payload(4 * MiB)), bytearray(4 * MiB)
    _region, key = shared(owner, reader, memory, rails=2)
    assert sorted(reader.stats()["adapters"]) == [f"{PROVIDER}0", f"{PROVIDER}1"]
    with bytes_through("veth0") as first, bytes_through("veth1") as second:
        reader.get(key, memoryview(into)[: 3 * MiB], timeout=PATIENCE)
    assert min(first(), second()) > MiB // 2

    dialer = reader._channel.opened.stream.dialer
    with netem("delay 50ms", "veth0", "veth1"):
        get = reader.iget(key, into)
        call(lambda: dialer._live[-1].endpoint.disconnect())
    get.wait(timeout=PATIENCE)
    assert into == memory


def test_memory_that_returns_at_the_same_address_is_not_taken_for_the_old(ends):
    sender, receiver = ends
    for seed in range(3):
        with mmap.mmap(-1, 300 * KiB) as memory:
            memory[:] = payload(len(memory), seed)
            with ferrule.register(memory) if seed == 0 else contextlib.nullcontext():
                sender.send(memory, tag=1, timeout=PATIENCE)
                region, key = shared(sender, receiver, memory)
                receiver.get(key, into := bytearray(len(memory)), timeout=PATIENCE)
                region.close()
            assert receiver.recv(tag=1, timeout=PATIENCE) == into == memory[:]


def test_transfer_and_region_outlive_the_registration_and_then_nothing_is_left(ends):
    sender, receiver = ends
    memory = bytearray(payload(MiB))
    with netem("delay 50ms", "veth0"), ferrule.register(memory):
        send, (region, key) = sender.isend(memory, tag=1), shared(sender, receiver, memory)
    receiver.get(key, into := bytearray(MiB), timeout=PATIENCE)
    assert receiver.recv(tag=1, timeout=PATIENCE) == into == memory
    send.wait(timeout=PATIENCE)
    region.close()
    # Each end has its slots, its rail's, and where there are windows a blank page.
    eventually(lambda: kernel_resources()["mr"] == (6 if LENDS_REGISTERED else 4))
    memory.append(0)  # nothing holds it


def test_read_only_memory_can_be_registered_sent_and_exposed(ends, tmp_path):
    sender, receiver = ends
    (path := tmp_path / "weights").write_bytes(data := payload(300 * KiB))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory:
        with ferrule.register(memory), sender.expose(memory) as region:
            sender.send(memory, timeout=PATIENCE)
            assert receiver.recv(timeout=PATIENCE) == data
            receiver.get(region.key, into := bytearray(len(data)), timeout=PATIENCE)
            assert into == data
        assert "copied" in sender.stats()["slow_path"]


def test_transfers_complete_when_locked_memory_runs_out_midway(ends):
    sender, receiver = ends
    message = payload(8 * MiB)
    with locked_memory_limit(7 * MiB), ferrule.register(target := bytearray(8 * MiB)):
        send = sender.isend(message)
        receiver.recv_into(target, timeout=PATIENCE)
        send.wait(timeout=PATIENCE)
    assert target == message
    assert "locked-memory limit" in sender.stats()["slow_path"]


def test_hosts_that_meet_on_a_network_without_a_device_get_rdma():
    for host in (PLAIN, "127.0.0.1"):
        with ferrule.listen(f"{host}:0") as listener:
            client, server = connect_to(listener, source=None, transports=["rdma"])
        with client, server:
            client.send(b"over RDMA")
            assert (server.transport, server.recv(timeout=PATIENCE)) == ("rdma", b"over RDMA")
            assert client.peer_address.host == host


def test_filtered_rdma_is_waited_for_once_and_warned_of_once(monkeypatch, caplog, stack):
    async def never(*arguments):
        tries.append(arguments)
        await sleep(PATIENCE)

    tries, options = [], {"transports": ["rdma", "tcp"], "handshake_timeout": 4}
    monkeypatch.setattr(sysfs, "is_software", lambda name: False)
    monkeypatch.setattr(upgrade, "follow", never)
    monkeypatch.setattr(passing, "_warned", False)
    stack.callback(call, lambda: get_reactor().service(upgrade.Failures)._hosts.clear())
    with caplog.at_level(logging.WARNING, "ferrule"):
        for reason in ("no answer", "s ago"):
            with pair(f"{A}:0", **options) as (client, _):
                assert client.transport == "tcp"
                assert reason in client.stats()["passed_over"]["rdma"]
        eventually(lambda: caplog.records)
    [record] = caplog.records
    assert "no answer" in record.message
    assert len(tries) == 1
