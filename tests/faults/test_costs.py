"""Work and memory grow no faster than what is asked for."""

import asyncio
import time

import pytest

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.kit import PATIENCE, KiB, MiB, background, connect_to, error_of


def assert_linear(cost_of, count):
    """Sixteen times the count would cost 256 times as much, if it were quadratic."""
    kit.quickest(lambda: cost_of(count) / cost_of(count // 16), 64, tries=3)


@pytest.mark.parametrize("kind", ["irecv", "irecv, own tags", "isend", "isend, own tags", "iget"])
def test_cancelling_newest_first_is_linear(transport, kind, peer):
    def cost_of(count):
        tags = range(count) if "own tags" in kind else [0] * count
        if kind == "iget":
            operations = [connection.iget(bytes(16), bytearray(1)) for _ in tags]
        elif "isend" in kind:
            operations = [connection.isend(b"x", tag=tag) for tag in tags]
        else:
            operations = [connection.irecv(tag=tag) for tag in tags]
        started = time.thread_time()
        assert all(operation.cancel() for operation in reversed(operations))
        return time.thread_time() - started

    connection = connect_to(peer, ferrule, transport, max_buffered=0)
    peer.stop()
    assert_linear(cost_of, 16_000)
    connection.abort()


@pytest.mark.parametrize("end", [0, -1], ids=["oldest first", "newest first"])
def test_dropping_finished_receives_is_linear(end):
    def cost_of(count):
        client, server = kit.pair(ferrule, "shm")
        with client, server:
            receives = [server.irecv() for _ in range(count)]
            client.send_many([b"x"] * count)
            client.flush()
            started = time.thread_time()
            while receives:
                receives.pop(end)
            return time.thread_time() - started

    assert_linear(cost_of, 16_000)


@pytest.mark.parametrize("tags", ["any", "one", "their own"])
def test_many_tasks_in_probe_are_linear(transport, tags, lasting_peer):
    async def probe_with(count):
        address = lasting_peer.call(kit.listen_in, transport)
        lasting_peer.start(kit.accept_in)
        async with await aio.connect(address) as connection:
            lasting_peer.result()
            started = time.thread_time()
            wanted = {"any": [ferrule.ANY] * count, "one": [0] * count}.get(tags, range(count))
            tasks = [asyncio.create_task(connection.probe(tag=tag)) for tag in wanted]
            await asyncio.sleep(0.01)
            for task in reversed(tasks[count // 2 :]):
                task.cancel()
            lasting_peer.call(send_on_tags, count // 2 if tags == "their own" else 1)
            assert {info.size for info in await asyncio.gather(*tasks[: count // 2])} == {1}
            return time.thread_time() - started

    def send_on_tags(my, count):
        for tag in range(count):
            my.connection.isend(b"x", tag=tag)

    assert_linear(lambda count: asyncio.run(probe_with(count)), 10_000)


def test_receiving_in_short_timeouts_copies_little(front, transport, lasting_peer):
    """Processor time is compared with that of copying the message."""

    def attempt():
        lasting_peer.start(lambda my: my.connection.send(b"\1" * size))
        started = time.process_time()
        while error := error_of(connection.recv_into, buffer, timeout=0.0005):
            assert type(error) is TimeoutError
            started = started if buffer[0] else time.process_time()
        receiving = time.process_time() - started
        lasting_peer.result()
        assert buffer.count(1) == size
        started = time.process_time()
        buffer[:] = bytearray(size)
        return receiving / (time.process_time() - started)

    size = 128 * MiB
    buffer = bytearray(size)
    with connect_to(lasting_peer, front, transport) as connection:
        kit.quickest(attempt, 15, tries=3)


@pytest.mark.unsanitized
def test_message_that_is_too_large_is_refused_before_any_copy(front_name, peer):
    def run(my):
        import numpy as np

        client, _ = kit.pair(kit.front_named(front_name), "tcp", max_message_size=MiB)
        broadcast = np.broadcast_to(np.zeros(1), (32 * MiB,))
        before, errors = kit.status("VmHWM"), []
        for view in broadcast, np.zeros((8 * KiB, 4 * KiB)).T:
            errors += [
                error_of(client.send, view),
                error_of(client.isend, memoryview(view)),
                error_of(client.send_many, [view]),
                error_of(client.send_parts, [b"head", view]),
                error_of(client.send_array, view),
                error_of(client.send_tree, {"weight": view}),
                error_of(ferrule.connect, client.peer_address, private_data=view),
            ]
        return {type(error) for error in errors}, kit.status("VmHWM") - before

    errors, growth = peer.call(run)
    assert errors == {ferrule.MessageTooLarge}
    assert growth < 32 * MiB


@pytest.mark.unsanitized
def test_idle_connections_cost_little_time_and_memory(front_name, transport, peer, lasting_peer):
    def serve(my):
        for _ in range(count + 1):
            my.connections.append(connection := my.listener.accept(timeout=PATIENCE))
            connection.send(connection.recv())

    def wait_on_many(my, address):
        def open_one():
            connection = front.connect(address)
            connection.send(bytes(100))
            connection.recv()
            operation = connection.irecv()
            return getattr(operation, "inner", operation)

        front = kit.front_named(front_name)
        my.first, my.before = open_one(), kit.footprint()["memory"]
        my.waiting = background(front.wait, [open_one() for _ in range(count)])

    def share_of_a_core(my):
        used = time.process_time()
        time.sleep(0.5)
        return (time.process_time() - used) / 0.5

    def memory_each(my):
        time.sleep(0.2)
        return (kit.footprint()["memory"] - my.before) / count

    count = 100
    address = lasting_peer.call(kit.listen_in, transport)
    lasting_peer.call(lambda my: setattr(my, "connections", []))
    lasting_peer.start(serve)
    peer.call(wait_on_many, address)
    lasting_peer.result()
    kit.quickest(lambda: peer.call(share_of_a_core), 0.01)
    kit.quickest(lambda: peer.call(memory_each), 32 * KiB, tries=20)
    assert not peer.call(lambda my: my.waiting.done())
    lasting_peer.call(lambda my: my.connections.clear())
