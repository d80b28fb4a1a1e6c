"""A selector among threads, tasks, signals and forks. tests/contract has its plain promises."""

import asyncio
import os
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule

PATIENCE = 60


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_mistakes_are_named(pair):
    connection, _ = pair()
    with ferrule.Selector() as selector:
        with pytest.raises(TypeError, match="not int"):
            selector.register(0)
        with pytest.raises(ValueError, match="not registered"):
            selector.unregister(connection)
        selector.register(connection)
        with pytest.raises(ValueError, match="registered already"):
            selector.register(connection)
    selector.close()
    for call in (selector.select, selector.fileno, lambda: selector.register(connection)):
        with pytest.raises(ferrule.Closed):
            call()


def test_every_client_among_idle_ones_is_answered_in_order(pair):
    def ask(connection):
        for number in range(300):
            connection.send(b"%d" % number * (20_000 if number % 50 == 0 else 1))
            assert connection.recv(timeout=PATIENCE).startswith(b"%d" % number)
        connection.close()

    pairs = [pair() for _ in range(100)]
    with ferrule.Selector() as selector, ThreadPoolExecutor(4) as pool:
        for _, server in pairs:
            selector.register(server)
        clients = [pool.submit(ask, client) for client, _ in pairs[:4]]
        busy = {server for _, server in pairs[:4]}
        while busy:
            ready = selector.select(timeout=PATIENCE)
            assert ready
            for server in ready:
                try:
                    server.send(server.recv(timeout=0))
                except ferrule.Closed:
                    busy.remove(server)
                    selector.unregister(server)
        for client in clients:
            client.result()


def test_the_descriptor_follows_the_queue_with_no_call_of_select(pair):
    client, server = pair()
    with ferrule.Selector() as selector, ferrule.Selector() as other:
        selector.register(server)
        other.register(server)
        for _ in range(3):
            client.send_many([b"one", b"two"])
            client.flush(timeout=PATIENCE)
            for _ in range(2):
                assert select.select([selector, other], [], [], 0)[0] == [selector, other]
                server.recv(timeout=0)
            assert other.select(timeout=0) == []  # which drives it, and may have a wake-up to read
            assert select.select([selector, other], [], [], 0)[0] == []


def test_connections_go_on_while_nobody_selects_and_after_closing(pair):
    client, server = pair()
    with ferrule.Selector() as selector:
        selector.register(server)
        assert selector.select(timeout=0) == []
        client.send(bytes(8 << 20), timeout=PATIENCE)
        client.flush(timeout=PATIENCE)
        assert selector.select(timeout=0) == [server]
    client.send(b"more")
    client.flush(timeout=PATIENCE)
    assert server.stats()["queued_by_tag"] == {0: 2}


def test_being_ready_is_no_probe(pair):
    server, client = pair(max_buffered=0)
    with ferrule.Selector() as selector:
        selector.register(server)
        send = client.isend(b"withdrawn")
        assert selector.select(timeout=PATIENCE) == [server]
        assert send.cancel()
        client.flush(timeout=PATIENCE)
        assert selector.select(timeout=0) == []
        with pytest.raises(TimeoutError):
            server.recv(timeout=0)


def test_a_discard_outlasts_a_message_that_is_withdrawn(pair):
    client, server = pair()
    assert server.isend(bytes(100 << 20), tag=1).cancel()
    client.discard(tag=1)
    server.send_many([b"unwanted", b"wanted"], tag=1)
    assert client.recv(tag=1, timeout=PATIENCE) == b"wanted"


def test_an_unregistered_receive_is_cancelled_when_dropped(pair):
    client, server = pair()
    with ferrule.Selector() as selector:
        selector.register(receive := server.irecv())
        client.send(b"kept")
        assert selector.select(timeout=PATIENCE) == [receive]
        selector.unregister(receive)
        del receive
        assert server.recv(timeout=0) == b"kept"


def test_other_threads_wake_every_select_by_registering_and_by_closing(pair):
    client, server = pair()
    client.send(b"")
    with ThreadPoolExecutor(3) as pool, ferrule.Selector() as selector:
        waits = [pool.submit(selector.select) for _ in range(3)]
        assert selector.select(timeout=0.05) == []
        selector.register(server)
        assert [wait.result(PATIENCE) for wait in waits] == [[server]] * 3
        server.recv()
        waits = [pool.submit(selector.select) for _ in range(3)]
        assert selector.select(timeout=0.05) == []
        selector.close()
        assert all(isinstance(wait.exception(PATIENCE), ferrule.Closed) for wait in waits)


def test_it_sees_messages_that_another_thread_reads_from_the_stream(pair):
    client, server = pair()
    with ThreadPoolExecutor(1) as pool, ferrule.Selector() as selector:
        selector.register(server)
        other = pool.submit(server.recv, tag=1, timeout=PATIENCE)
        for _ in range(50):
            client.send(b"ours")
            assert selector.select(timeout=PATIENCE) == [server]
            assert server.recv(timeout=0) == b"ours"
        client.send(b"theirs", tag=1)
        assert other.result() == b"theirs"


def test_tasks_share_a_selector_and_may_be_cancelled(pair):
    async def main():
        async with ferrule.aio.Selector() as selector:
            selector.register(server)
            waits = [asyncio.create_task(selector.select()) for _ in range(3)]
            assert await selector.select(timeout=0.02) == []
            waits.pop().cancel()
            client.send(b"")
            assert await asyncio.gather(*waits) == [[server]] * 2
            server.recv()
            wait = asyncio.create_task(selector.select())
            assert await selector.select(timeout=0.02) == []
        with pytest.raises(ferrule.Closed):
            await wait

    client, server = pair()
    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_selector_that_is_closed_or_dropped_leaves_no_descriptor(pair):
    _, server = pair()
    for end in (ferrule.Selector.close, lambda _: None):
        selector = ferrule.Selector()
        selector.register(server)
        path = f"/proc/self/fd/{selector.fileno()}"
        assert os.path.lexists(path)
        end(selector)
        del selector
        assert not os.path.lexists(path)


def test_a_client_that_gives_up_leaves_the_listener_idle():
    with ferrule.listen("127.0.0.1:0") as listener, ferrule.Selector() as selector:
        selector.register(listener)

        async def give_up():
            connecting = asyncio.create_task(ferrule.aio.connect(listener.address))
            assert await asyncio.to_thread(selector.select, timeout=PATIENCE) == [listener]
            connecting.cancel()

        asyncio.run(give_up())
        deadline = time.monotonic() + PATIENCE
        while selector.select(timeout=0):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_ctrl_c_ends_a_select_and_a_forked_child_is_refused():
    program = """if True:
        import os, signal, warnings, ferrule
        warnings.simplefilter("ignore", DeprecationWarning)
        selector = ferrule.Selector()
        selector.register(ferrule.listen("127.0.0.1:0"))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            selector.select()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        if not os.fork():
            try:
                selector.select()
            except ferrule.Error as error:
                print("forked" in str(error))
            selector.close()
        else:
            print(os.wait()[1], selector.select(timeout=0))
    """
    assert run(program) == "interrupted\nTrue\n0 []\n"
