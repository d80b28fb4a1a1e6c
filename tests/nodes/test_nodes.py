"""Two nodes share one connection, whoever dials and whenever."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
import ferrule.aio
from ferrule._progress.receives import start_reserved_receive
from ferrule._progress.sends import start_reserved_send
from ferrule._progress.waiting import finish
from ferrule._protocol import nodes
from tests.interop.ucx_support import WAIT, eventually

ANYWHERE = "127.0.0.1:0"
LOWEST, HIGHEST = nodes.pack_hello(bytes(16)), nodes.pack_hello(b"\xff" * 16)


@pytest.fixture(params=["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def new_node():
    with contextlib.ExitStack() as stack:
        yield lambda address=ANYWHERE, **more: stack.enter_context(ferrule.Node(address, **more))


@pytest.fixture(params=["chooser first", "chooser second"])
def pair(request, transport, new_node):
    both = [new_node(transports=[transport]) for _ in range(2)]
    first = request.param == "chooser first"
    return sorted(both, key=lambda node: node._peering._referee.node_id, reverse=first)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def assert_joined(near, far):
    for sender, receiver in [(near, far), (far, near)]:
        word = os.urandom(8)
        sender.send(word)
        assert receiver.recv(timeout=WAIT) == word


def assert_nothing_to_accept(*all_nodes):
    for node in all_nodes:
        with pytest.raises(TimeoutError):
            node.accept(timeout=0.02)


def at_once(pool, *calls):
    barrier = threading.Barrier(len(calls))
    futures = [pool.submit(lambda call=call: (barrier.wait(WAIT), call())[1]) for call in calls]
    return [future.result(WAIT) for future in futures]


def test_connect_returns_the_open_connection_whoever_dialed_it(pair, transport):
    one, other = pair
    near = one.connect(other.address)
    far = other.accept(timeout=WAIT)
    assert near.transport == far.transport == transport
    assert one.connect(other.address) is near
    assert other.connect(one.address) is far
    assert_joined(near, far)
    assert near.stats()["messages_sent"] == near.stats()["messages_received"] == 1
    assert_nothing_to_accept(one, other)


def test_accept_can_poll(new_node):
    one, other = new_node(), new_node()
    near, accepted = one.connect(other.address), []

    def poll():
        with contextlib.suppress(TimeoutError):
            accepted.append(other.accept(timeout=0))
        return accepted

    eventually(poll)
    assert_joined(near, *accepted)


def test_accept_leaves_out_what_connect_has_returned(pair):
    one, other = pair
    one.connect(other.address).send(b"before it asked", tag=3)
    far = other.connect(one.address)
    assert far.probe(timeout=WAIT).tag == 3
    assert far.recv(tag=3, timeout=WAIT) == b"before it asked"
    assert_nothing_to_accept(one, other)


def test_both_dialing_at_once_again_and_again_gives_one_connection(pair, pool):
    one, other = pair
    for round in range(20):
        dials = [lambda: one.connect(other.address), lambda: other.connect(one.address)]
        near, far, near_again, far_again = at_once(pool, *dials, *dials)
        assert near is near_again and far is far_again
        assert_joined(near, far)
        closing, left = (near, far) if round % 2 else (far, near)
        closing.close()
        with pytest.raises(ferrule.Closed):
            left.recv(timeout=WAIT)
    assert_nothing_to_accept(one, other)


def test_a_node_known_under_two_addresses_is_one_peer(pair, pool):
    one, other = pair
    by_name = f"localhost:{other.address.port}"
    near, again = at_once(pool, lambda: one.connect(other.address), lambda: one.connect(by_name))
    assert near is again is one.connect(("::ffff:127.0.0.1", other.address.port))
    assert_joined(near, other.accept(timeout=WAIT))
    assert_nothing_to_accept(one, other)


def test_a_node_that_dials_itself_accepts_the_other_end(new_node, transport):
    node = new_node(transports=[transport])
    near = node.connect(node.address)
    assert node.connect(f"localhost:{node.address.port}") is near
    assert_joined(near, node.accept(timeout=WAIT))
    assert_nothing_to_accept(node)


def test_dialing_straight_after_an_abort_gives_a_new_connection(pair):
    one, other = pair
    for _ in range(10):
        old = one.connect(other.address)
        old_far = other.accept(timeout=WAIT)
        old.abort()
        new = one.connect(other.address)
        assert_joined(new, other.accept(timeout=WAIT))
        with pytest.raises(ferrule.PeerLost):
            old_far.recv(timeout=WAIT)
        new.close()


def test_a_peer_that_restarts_on_the_same_port_is_a_new_peer(new_node, transport):
    script = """
import sys, ferrule
node = ferrule.Node(sys.argv[1])
print(node.address, flush=True)
connection = node.accept(timeout=60)
connection.send(connection.recv(timeout=60))
sys.stdin.read()
"""
    node, address, lost = new_node(transports=[transport]), ANYWHERE, []
    for _ in range(2):
        command, pipe = [sys.executable, "-c", script, address], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:
            address = peer.stdout.readline().strip()
            connection = node.connect(address)
            connection.send(b"echo")
            assert connection.recv(timeout=WAIT) == b"echo"
            peer.kill()
        lost.append(connection)
        for old in lost:
            with pytest.raises(ferrule.PeerLost):
                old.recv(timeout=WAIT)
    with pytest.raises(ConnectionRefusedError):
        node.connect(address)


def test_close_delivers_what_was_sent_and_ends_every_wait(pair, pool):
    one, other = pair
    accepting = pool.submit(one.accept)
    near = one.connect(other.address)
    near.send(bytes(1 << 20))
    one.close()
    assert len(other.accept(timeout=WAIT).recv(timeout=WAIT)) == 1 << 20
    assert near.closed
    assert isinstance(accepting.exception(WAIT), ferrule.Closed)
    with pytest.raises(ferrule.Closed):
        one.connect(other.address)
    one.close()


def test_a_dial_that_gets_no_answer_ends_with_its_timeout_or_the_node(new_node, pool):
    node = new_node()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(WAIT)
        connecting = pool.submit(node.connect, silent.getsockname())
        with silent.accept()[0] as sock:
            with pytest.raises(TimeoutError, match=str(silent.getsockname()[1])):
                node.connect(silent.getsockname(), timeout=0.05)
            assert not connecting.done()
            node.close()
            assert isinstance(connecting.exception(WAIT), ferrule.Closed)
            sock.settimeout(WAIT)
            while sock.recv(4096):
                pass


def test_nodes_must_share_their_secret(new_node):
    one, other, stranger = new_node(secret=b"ours"), new_node(secret=b"ours"), new_node(secret="x")
    with pytest.raises(ferrule.AuthenticationError):
        stranger.connect(one.address)
    assert_joined(one.connect(other.address), other.accept(timeout=WAIT))
    assert_nothing_to_accept(one)


def test_nodes_that_buffer_nothing_still_agree(new_node, pool):
    one, other = new_node(max_buffered=0), new_node(max_buffered=0)
    near, far = one.connect(other.address), other.connect(one.address)
    sending = near.isend(b"x")
    assert far.recv(timeout=WAIT) == b"x"
    sending.wait(timeout=WAIT)


def test_nodes_and_plain_sockets_tell_each_other_apart(new_node, pool):
    node = new_node()
    with pytest.raises(ferrule.Rejected, match="this is a node"):
        ferrule.connect(node.address)
    with ferrule.listen(ANYWHERE) as listener:
        accepting = pool.submit(listener.accept, timeout=WAIT)
        with pytest.raises(ferrule.ProtocolError, match="not a node"):
            node.connect(listener.address)
        accepting.result(WAIT).abort()


def test_a_node_that_does_not_accept_turns_new_peers_away(new_node):
    full, first, second = new_node(backlog=1), new_node(), new_node()
    near = first.connect(full.address)
    eventually(lambda: full._peering._arrivals.items)
    with pytest.raises(ferrule.Rejected, match="backlog"):
        second.connect(full.address)
    assert first.connect(f"localhost:{full.address.port}") is near
    assert_joined(near, full.accept(timeout=WAIT))
    assert_joined(second.connect(full.address), full.accept(timeout=WAIT))


def say(connection, note):
    finish(start_reserved_send(connection._channel, bytes.fromhex(note), 0x4E), WAIT)


def hear(connection):
    return finish(start_reserved_receive(connection._channel, 0x4E), WAIT).hex()


@pytest.mark.parametrize("who_knows", ["the dialer", "the chooser"])
def test_a_spare_replaces_a_connection_that_turns_out_to_be_over(new_node, who_knows):
    node = new_node()
    with (
        ferrule.connect(node.address, private_data=LOWEST) as first,
        ferrule.connect(node.address, private_data=LOWEST) as spare,
    ):
        assert [hear(first), hear(spare)] == ["010100000000000000", "020100000000000000"]
        old = node.accept(timeout=WAIT)
        if who_knows == "the chooser":
            old.abort()
            assert hear(spare) == "030100000000000000"
        say(spare, "030100000000000000")
        assert hear(spare) == "010200000000000000"
        assert_joined(spare, node.accept(timeout=WAIT))


@pytest.mark.parametrize("note", ["", "09" * 9, "020100000000000000", "030100000000000000"])
def test_a_bad_note_ends_only_that_connection(new_node, caplog, note):
    caplog.set_level(logging.WARNING, "ferrule")
    node, other = new_node(), new_node()
    with ferrule.connect(node.address, private_data=HIGHEST) as liar:
        say(liar, note)
        with pytest.raises(ferrule.PeerLost):
            liar.recv(timeout=WAIT)
    eventually(lambda: "broke the protocol" in caplog.text)
    assert_joined(other.connect(node.address), node.accept(timeout=WAIT))


def test_a_connection_that_is_kept_after_its_dial_timed_out_is_accepted(new_node, pool):
    node = new_node()
    with ferrule.listen(ANYWHERE) as listener:
        waiting = node._peering.connect(listener.address)
        with listener.next_request(timeout=WAIT).accept(HIGHEST) as slow:
            eventually(lambda: "agreeing" in waiting.describe())
            assert waiting.cancel()
            say(slow, "010700000000000000")
            assert_joined(slow, node.accept(timeout=WAIT))


def test_a_dropped_node_stops_listening_and_leaves_its_connections_open(new_node):
    other, dropped = new_node(), ferrule.Node(ANYWHERE)
    address, near = dropped.address, dropped.connect(other.address)
    del dropped

    def port_is_free():
        with contextlib.suppress(OSError), ferrule.listen(address):
            return True

    eventually(port_is_free)
    with near:
        assert_joined(near, other.accept(timeout=WAIT))


def test_closed_nodes_leave_no_descriptor(transport, pool):
    def meet():
        with ferrule.Node(f"{transport}://{ANYWHERE}") as one, ferrule.Node(ANYWHERE) as other:
            dials = [lambda: one.connect(other.address), lambda: other.connect(one.address)]
            return at_once(pool, *dials)

    at_once(pool, *[meet] * 2)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    ended = [meet() for _ in range(20)]
    assert all(connection.closed for both in ended for connection in both)
    # The pool's threads each hold a poller.
    pool.shutdown()
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_asyncio_nodes_dial_at_once_and_a_cancelled_accept_loses_nothing(transport):
    async def main():
        third = await ferrule.aio.Node(ANYWHERE)
        async with (
            ferrule.aio.Node(ANYWHERE, transports=[transport]) as one,
            ferrule.aio.Node(ANYWHERE) as other,
            third,
        ):
            near, far = await asyncio.gather(one.connect(other.address), other.connect(one.address))
            await near.send(b"hello")
            assert await far.recv() == b"hello"
            accepting = asyncio.create_task(one.accept())
            await asyncio.sleep(0)
            with ferrule.Node(ANYWHERE) as blocking:
                blocking.connect(one.address).send(b"kept")  # while the loop is held up
            accepting.cancel()
            assert await (await one.accept()).recv() == b"kept"
            assert accepting.cancelled()

    asyncio.run(asyncio.wait_for(main(), WAIT))
