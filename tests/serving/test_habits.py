"""What a Python programmer expects to work, and to be told."""

import asyncio
import inspect
import logging
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ferrule

PATIENCE = 60


@pytest.fixture
def vacant():
    """An address at which nobody listens yet, and which the kernel gives to nobody else."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


def test_connect_can_wait_for_its_server_but_takes_no_for_an_answer(vacant):
    with pytest.raises(TimeoutError, match=vacant):
        ferrule.connect(vacant, wait=True, timeout=0.1)
    with ThreadPoolExecutor(2) as pool:
        first, second = (
            pool.submit(ferrule.connect, vacant, wait=True, private_data=name)
            for name in (b"welcome", b"unwelcome")
        )
        with pytest.raises(TimeoutError):
            first.result(0.1)
        with ferrule.listen(vacant) as listener:
            requests = [listener.next_request(timeout=PATIENCE) for _ in range(2)]
            by_name = {request.private_data: request for request in requests}
            by_name[b"unwelcome"].reject()
            with by_name[b"welcome"].accept(b"hello"), first.result() as connection:
                assert connection.private_data == b"hello"
            assert isinstance(second.exception(), ferrule.Rejected)


def test_await_async_with_and_async_for(vacant):
    async def client():
        async with ferrule.aio.connect(vacant, wait=True) as connection:
            await connection.isend(b"one")
            await connection.send(b"two")
            await connection.send(await connection.irecv())
        return connection.closed

    async def main():
        task = asyncio.create_task(client())
        await asyncio.sleep(0.02)
        async with ferrule.aio.listen(vacant) as listener, await listener.accept() as connection:
            await asyncio.gather(connection.isend(b"three"))
            assert [message async for message in connection] == [b"one", b"two", b"three"]
        assert await task

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_connect_is_a_coroutine_function_still(vacant):
    assert inspect.iscoroutinefunction(ferrule.aio.connect)
    with pytest.raises(ConnectionRefusedError):
        asyncio.run(ferrule.aio.connect(vacant))


def test_aio_is_loaded_on_first_use():
    program = "import sys, ferrule; print('asyncio' in sys.modules, ferrule.aio.connect.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False connect\n"
    assert not hasattr(ferrule, "asyncio")


def test_text_and_microseconds_are_refused_with_the_remedy(pair):
    connection, _ = pair()
    for call in (
        lambda: connection.send("text"),
        lambda: connection.send_many(["text"]),
        lambda: connection.send_parts(["text"]),
        lambda: ferrule.connect(connection.peer_address, private_data="text"),
    ):
        with pytest.raises(TypeError, match="encode"):
            call()
    with pytest.raises(ValueError, match=r"spin is in seconds.* 50e-6"):
        ferrule.listen("127.0.0.1:0", spin=50)


def test_operations_and_regions_say_what_they_are(pair):
    server, client = pair(max_buffered=0)
    peer = client.peer_address
    receive, send = client.irecv(tag=3), client.isend(b"data", tag=4)
    assert f"under way: waiting for a message with tag 3 from {peer}>" in repr(receive)
    assert repr(send) == f"<ferrule operation, under way: sending with tag 4 to {peer}>"
    receive.cancel()
    server.recv(tag=4)
    send.wait()
    assert ("cancelled" in repr(receive), "done" in repr(send)) == (True, True)
    with client.expose([bytes(3), bytes(4)]) as region:
        assert repr(region) == f"<ferrule region of 7 bytes for {peer}, read-only, open>"
    assert repr(region).endswith("closed>")


def test_pings_are_not_traffic(pair):
    connection, _ = pair(silence_timeout=1)
    deadline = time.monotonic() + 10
    while connection.stats()["idle_seconds"] < 0.7:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_opening_aborting_and_losing_are_logged_at_info(pair, caplog):
    caplog.set_level(logging.INFO, "ferrule")
    client, server = pair()
    client.abort("enough")
    expected = [
        f"{client.peer_address}: connected over {client.transport}",
        f"{client.peer_address}: aborted: ",
        f"{server.peer_address}: failed: lost {server.peer_address}: it aborted: enough",
    ]
    deadline = time.monotonic() + PATIENCE
    while not all(text in caplog.text for text in expected):
        assert time.monotonic() < deadline, caplog.text
        time.sleep(0.01)
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_the_example_of_a_service_runs():
    example = Path(__file__).parents[2] / "examples/service.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "a slow request timed out",
        "a quick one: done",
        "one under way at shutdown: took too long",
        "late replies still queued: {}",
        "the service exited with status 0",
    ]
