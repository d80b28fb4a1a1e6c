"""10,000 cycles of each way of ending a connection leave the process as it was."""

import asyncio
import contextlib
import time

import pytest

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.by_hand import RawHandshake, dial, frame
from tests.faults.kit import PATIENCE, MiB, error_of

CYCLES = 10_000
AT_ONCE = 20


def leave_work_behind(blocking, awaited):
    for end in blocking, awaited:
        end.isend(b"unread")
        end.irecv(tag=1)
        end.expose(bytearray(100))
        end.iget(bytes(16), bytearray(100))


async def open_some(listener, **options):
    """Each connection has an end of each front, and they take turns at the transports."""
    dialing = [
        asyncio.ensure_future(aio.connect(listener.address, transports=[transport], **options))
        for transport in kit.TRANSPORTS * (AT_ONCE // 2)
    ]
    await asyncio.sleep(0)
    return dialing


async def connected(listener):
    dialing = await open_some(listener)
    servers = [listener.accept(timeout=PATIENCE) for _ in dialing]
    servers = {server.peer_address: server for server in servers}
    pairs = [(servers[client.local_address], client) for client in await asyncio.gather(*dialing)]
    for pair in pairs:
        leave_work_behind(*pair)
    return pairs


async def expect(kind, calls):
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {kind}


async def close(listener):
    pairs = await connected(listener)
    await asyncio.gather(*(client.close() for _, client in pairs))
    for server, _ in pairs:
        server.close()


async def abort(listener):
    """To the other end this is also what a killed process looks like."""
    pairs = await connected(listener)
    for server, _ in pairs:
        server.abort()
    await expect(ferrule.PeerLost, [client.recv(tag=2) for _, client in pairs])


async def drop(listener):
    clients = [client for _, client in await connected(listener)]
    await expect(ferrule.Closed, [client.recv(tag=2) for client in clients])


async def reject(listener):
    dialing = await open_some(listener)
    for _ in dialing:
        listener.next_request(timeout=PATIENCE).reject()
    await expect(ferrule.Rejected, dialing)


async def give_up(listener):
    dialing = await open_some(listener)
    requests = [listener.next_request(timeout=PATIENCE) for _ in dialing]
    for task in dialing:
        task.cancel()
    await expect(asyncio.CancelledError, dialing)
    requests.clear()


async def wrong_secret(listener):
    await expect(ferrule.AuthenticationError, await open_some(listener, secret="wrong"))


async def break_the_protocol(listener):
    with contextlib.ExitStack() as stack:
        liars = [RawHandshake(stack.enter_context(dial(listener.address))) for _ in range(AT_ONCE)]
        for liar in liars:
            liar.hello("tcp")
        servers = [listener.accept(timeout=PATIENCE) for _ in liars]
        for liar in liars:
            liar.sock.sendall(frame(99))
        assert {type(error_of(server.recv)) for server in servers} == {ferrule.ProtocolError}


def run_cycles(my, way):
    async def run(cycles):
        for _ in range(cycles // AT_ONCE):
            await way(listener)

    with ferrule.listen(kit.LOOPBACK) as listener, asyncio.Runner() as runner:
        bystanders = [kit.pair(ferrule, transport) for transport in kit.TRANSPORTS]
        runner.run(run(500))
        time.sleep(0.1)
        before = kit.footprint()
        runner.run(run(CYCLES))
        kit.eventually(lambda: kit.descriptors() <= before["descriptors"], "descriptors leaked")
        for ends in bystanders:
            kit.round_trip(*ends)
        return before, kit.footprint()


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "way", [close, abort, drop, reject, give_up, wrong_secret, break_the_protocol]
)
@pytest.mark.unsanitized
def test_descriptors_threads_mappings_and_memory_stay_flat(way, peer):
    peer.start(run_cycles, way)
    before, after = peer.result(500)
    assert after["threads"] <= before["threads"] + 1  # the one for log records comes and goes
    assert after["mappings"] <= before["mappings"] + 8
    assert after["memory"] <= before["memory"] + MiB  # 100 bytes for each cycle
