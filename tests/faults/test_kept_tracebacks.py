"""An exception that outlives a wait does not keep a dropped receive alive."""

import asyncio

import pytest

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.kit import PATIENCE


def test_blocking_wait(transport):
    client, server = kit.pair(ferrule, transport)
    with client, server:
        with pytest.raises(TimeoutError) as first:
            ferrule.wait([server.irecv()], timeout=0.01)
        with pytest.raises(TimeoutError) as second:
            server.irecv().wait(timeout=0.01)
        client.send_many([b"one", b"two", b"three"])
        assert server.recv(timeout=PATIENCE) == b"one"
        assert first.tb and second.tb


def test_awaited_wait(transport):
    async def run():
        async with await aio.listen(f"{transport}://{kit.LOOPBACK}") as listener:
            client, server = await asyncio.gather(aio.connect(listener.address), listener.accept())
        kept = []
        for wait in (
            lambda: aio.wait([server.irecv()], timeout=0.01),
            lambda: server.irecv().wait(timeout=0.01),
            lambda: asyncio.wait_for(aio.wait([server.irecv()]), 0.01),
            lambda: asyncio.wait_for(server.irecv().wait(), 0.01),
        ):
            with pytest.raises(TimeoutError) as caught:
                await wait()
            kept.append(caught.value)
        async with client, server:
            await client.send_many(b"%d" % number for number in range(5))
            return await server.recv(timeout=PATIENCE)

    assert asyncio.run(run()) == b"0"
