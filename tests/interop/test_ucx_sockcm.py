"""UCX's socket connection manager, against libuct and against a peer that speaks it by hand."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule.compat import ucx
from ferrule.compat.ucx import aio
from tests.interop.ucx_support import WAIT, HandPeer, eventually
from tests.peers.uct import Manager, to_hex

REQUEST = bytes.fromhex("0300000000000000 00 00000000000000 636c69")
ACCEPT = bytes.fromhex("0300000000000000 00 00000000000000 737276")
REJECT = bytes.fromhex("0000000000000000 e9 00000000000000")
CONFIRM = bytes(16)

each_size = pytest.mark.parametrize("size", [0, 1, 2064])


@pytest.fixture
def listener():
    with ucx.listen("tcp://127.0.0.1:0") as listening:
        yield listening


@pytest.fixture
def peer():
    with HandPeer() as hand:
        yield hand


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as executor:
        yield executor


@each_size
def test_libuct_accepts_us(size):
    with Manager("tcp", "accept", "127.0.0.1", 0, "s" * size) as uct:
        assert uct.max_private_data == ucx.max_private_data("tcp")
        with ucx.connect(f"tcp://127.0.0.1:{uct.port}", private_data=b"c" * size) as connection:
            assert connection.private_data == b"s" * size
            assert (connection.transport, connection.peer_fabric_address) == ("tcp", None)
            assert uct.expect("request") == [to_hex(b"c" * size)]
            uct.expect("notified")
        assert connection.closed
        uct.expect("disconnected")
        assert uct.wait() == 0


def test_libuct_rejects_us():
    with Manager("tcp", "reject", "127.0.0.1", 0, "") as uct:
        with pytest.raises(ferrule.Rejected) as caught:
            ucx.connect(f"tcp://127.0.0.1:{uct.port}")
        assert caught.value.private_data == b""
        assert uct.wait() == 0


def test_libuct_sees_a_reset_if_we_close_without_confirming():
    with Manager("tcp", "accept", "127.0.0.1", 0, "srv") as uct:
        ucx.connect(f"tcp://127.0.0.1:{uct.port}", confirm=False).close()
        uct.expect("request")
        assert "reset" in uct.expect("error")


@each_size
def test_we_accept_libuct(listener, size):
    with Manager("tcp", "connect", "127.0.0.1", listener.address.port, "c" * size) as uct:
        request = listener.next_request(timeout=WAIT)
        assert request.private_data == b"c" * size
        with request.accept(b"s" * size, timeout=WAIT) as connection:
            assert uct.expect("connected") == [to_hex(b"s" * size)]
            connection.wait_closed(timeout=WAIT)
        uct.expect("disconnected")
        assert uct.wait() == 0


@pytest.mark.parametrize("reason", [b"", b"go away"])
def test_we_reject_libuct(listener, reason):
    with Manager("tcp", "connect", "127.0.0.1", listener.address.port, "cli") as uct:
        listener.next_request(timeout=WAIT).reject(reason)
        uct.expect("rejected")
        assert uct.wait() == 4


def test_a_client_that_is_killed_before_the_answer_cannot_be_accepted(listener):
    with Manager("tcp", "connect", "127.0.0.1", listener.address.port, "cli") as uct:
        request = listener.next_request(timeout=WAIT)
        uct.kill()
        with pytest.raises(ferrule.PeerLost):
            request.accept(timeout=WAIT)


def test_our_client_sends_the_captured_bytes_each_in_its_turn(peer, pool):
    address = f"tcp://{peer.host}:{peer.port}"
    connecting = pool.submit(ucx.connect, address, private_data=b"cli", confirm=False)
    sock = peer.accept()
    sock.expect(REQUEST)
    sock.send(ACCEPT)
    connection = connecting.result(WAIT)
    assert sock.is_quiet()
    connection.confirm()
    connection.confirm()
    sock.expect(CONFIRM)
    closing = pool.submit(connection.close)
    sock.expect_end()
    assert not closing.done()
    sock.close()
    closing.result(WAIT)


def test_our_server_sends_the_captured_bytes_and_waits_to_be_confirmed(listener, peer, pool):
    sock = peer.dial(listener.address, REQUEST)
    accepting = pool.submit(listener.next_request(timeout=WAIT).accept, b"srv")
    sock.expect(ACCEPT)
    assert not accepting.done()
    sock.send(CONFIRM)
    connection = accepting.result(WAIT)
    assert connection.private_data == b"cli"
    sock.sock.shutdown(socket.SHUT_WR)
    sock.expect_end()
    assert connection.wait_closed(timeout=WAIT) is None


def test_a_request_that_is_dropped_or_left_is_rejected(listener, peer):
    dropped = peer.dial(listener.address, REQUEST)
    listener.next_request(timeout=WAIT)
    dropped.expect(REJECT)
    dropped.expect_end()
    left = peer.dial(listener.address, REQUEST)
    request = listener.next_request(timeout=WAIT)
    listener.close()
    left.expect(REJECT)
    with pytest.raises(ferrule.Closed):
        request.accept()


def test_a_client_that_never_confirms_does_not_hold_up_the_next(peer, pool):
    with ucx.listen("tcp://127.0.0.1:0", handshake_timeout=2) as listener:
        accepting = pool.submit(listener.accept, timeout=WAIT)
        stalled = peer.dial(listener.address, REQUEST)
        stalled.expect(CONFIRM)  # an accept with no data has the same bytes
        stalled.expect_end()
        with ucx.connect(listener.address, private_data=b"next"):
            assert accepting.result(WAIT).private_data == b"next"


BAD_REQUESTS = {
    "claims 2065 bytes": (2065).to_bytes(16, "little") + bytes(2065),
    "claims 18446744073709551615 bytes": b"\xff" * 8 + bytes(8),
    "error status -23": REJECT,
    "out of turn": REQUEST + CONFIRM,
    "within 2 s": REQUEST[:-1],
}


@pytest.mark.parametrize("reason", BAD_REQUESTS)
def test_a_bad_request_ends_only_its_own_connection(peer, caplog, reason):
    caplog.set_level(logging.INFO, "ferrule")
    limit = 2 if "within" in reason else WAIT
    with ucx.listen("tcp://127.0.0.1:0", handshake_timeout=limit) as listener:
        peer.dial(listener.address, BAD_REQUESTS[reason]).expect_end()
        eventually(lambda: reason in caplog.text)
        peer.dial(listener.address, ACCEPT)
        assert listener.next_request(timeout=WAIT).private_data == b"srv"


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", ferrule.ProtocolError),
        (bytes(8) + b"\xfd" + bytes(7), ferrule.ProtocolError),
        (ACCEPT[:-1], ferrule.PeerLost),
    ],
)
def test_a_bad_answer_fails_the_connect(peer, pool, answer, error):
    connecting = pool.submit(ucx.connect, f"tcp://{peer.host}:{peer.port}", private_data=b"cli")
    sock = peer.accept()
    sock.expect(REQUEST)
    sock.send(answer)
    sock.close()
    assert isinstance(connecting.exception(WAIT), error)


def test_a_server_that_never_answers_costs_the_timeout(peer):
    with pytest.raises(TimeoutError, match=str(peer.port)):
        ucx.connect(f"tcp://{peer.host}:{peer.port}", private_data=b"cli", timeout=2)
    sock = peer.accept()
    sock.expect(REQUEST)
    sock.expect_end()


def test_bad_arguments_are_refused_before_anything_is_sent(listener, peer):
    with pytest.raises(ferrule.MessageTooLarge):
        ucx.connect(listener.address, private_data=bytes(2065))
    for address in ("127.0.0.1:1", "shm://127.0.0.1:1"):
        for call in (ucx.connect, ucx.listen):
            with pytest.raises(ValueError, match="tcp:// or rdma://"):
                call(address)
    sock = peer.dial(listener.address, REQUEST)
    request = listener.next_request(timeout=WAIT)
    with pytest.raises(ferrule.MessageTooLarge):
        request.accept(bytes(2065))
    request.reject()
    sock.expect(REJECT)


def test_asyncio_takes_both_ends():
    async def serve(listener):
        async for request in listener:
            if request.private_data == b"good":
                async with await request.accept(b"welcome") as connection:
                    return await connection.wait_closed()
            await request.reject(b"no")

    async def main():
        async with await aio.listen("tcp://[::1]:0") as listener:
            server = asyncio.create_task(serve(listener))
            with pytest.raises(ferrule.Rejected) as caught:
                await aio.connect(listener.address)
            assert caught.value.private_data == b"no"
            connecting = aio.connect(listener.address, private_data=b"good", confirm=False)
            async with await connecting as connection:
                assert connection.private_data == b"welcome"
                await connection.confirm()
            await server

    asyncio.run(asyncio.wait_for(main(), WAIT))
