"""Either side closes or aborts, or both do, with traffic in either direction."""

import os
import signal
import time

import pytest

import ferrule
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.kit import PATIENCE, SIZES, KiB, MiB, background, connect_to, error_of, payload
from tests.faults.puppet import Puppet

pytestmark = pytest.mark.on_rdma
EXPECTED = list(range(len(SIZES)))


def start_sends(connection):
    return [connection.isend(payload(number, size)) for number, size in enumerate(SIZES)]


def read_to_the_end(connection):
    numbers = []
    while not (error := error_of(lambda: numbers.append(kit.number_of(connection.recv())))):
        pass
    return numbers, type(error)


def send_until_refused(connection):
    count = 0
    while not (error := error_of(connection.send, payload(count, SIZES[count % len(SIZES)]))):
        count += 1
    return count, type(error)


@pytest.mark.parametrize("max_buffered", [0, 64 * MiB])
@pytest.mark.parametrize("closer", ["client", "server"])
def test_clean_close_delivers_everything(front, transport, lasting_peer, closer, max_buffered):
    def send_and_close(connection):
        start_sends(connection)
        connection.close(timeout=PATIENCE)

    connection = connect_to(lasting_peer, front, transport, max_buffered=max_buffered)
    if closer == "client":
        lasting_peer.start(lambda my: read_to_the_end(my.connection))
        send_and_close(connection)
        outcome = lasting_peer.result()
    else:
        lasting_peer.start(lambda my: send_and_close(my.connection))
        outcome = read_to_the_end(connection)
        lasting_peer.result()
    assert outcome == (EXPECTED, ferrule.Closed)


def test_close_delivers_everything_to_a_peer_that_keeps_sending(front, transport, lasting_peer):
    connection = connect_to(lasting_peer, front, transport)
    lasting_peer.start(
        lambda my: (send_until_refused(my.connection), read_to_the_end(my.connection))
    )
    connection.probe(timeout=PATIENCE)
    start_sends(connection)
    connection.close(timeout=PATIENCE)
    (_, refusal), outcome = lasting_peer.result()
    assert refusal is ferrule.Closed
    assert outcome == (EXPECTED, ferrule.Closed)


def end_at(connection, moment, verb):
    """Returns which sends succeeded, what `verb` raised, and what could be read."""
    reading = background(read_to_the_end, connection)
    time.sleep(max(0, moment - time.monotonic()))
    sends = []
    error_of(lambda: sends.extend(start_sends(connection)))
    error = error_of(getattr(connection, verb))
    sent = [n for n, send in enumerate(sends) if not error_of(send.wait, timeout=PATIENCE)]
    return sent, error, reading.result(PATIENCE)


def test_both_close_at_once_and_all_that_was_sent_arrives(front, transport, lasting_peer):
    delivered = 0
    for delay in 0, 0.002, 0.01:
        connection = connect_to(lasting_peer, front, transport)
        moment = time.monotonic() + delay
        lasting_peer.start(lambda my, moment: end_at(my.connection, moment, "close"), moment)
        sent, error, (got, ending) = end_at(connection, moment, "close")
        their_sent, their_error, (their_got, their_ending) = lasting_peer.result()
        assert (error, their_error) == (None, None)
        assert ending is their_ending is ferrule.Closed
        assert set(sent) <= set(their_got)
        assert set(their_sent) <= set(got)
        assert (got, their_got) == (sorted(got), sorted(their_got))
        delivered += len(sent) + len(their_sent)
    assert delivered >= 3 * len(SIZES)  # whoever closes first has sent everything


@pytest.mark.parametrize("their_verb", ["close", "abort"])
def test_abort_that_crosses_a_close_or_an_abort_ends_both(
    front, transport, lasting_peer, their_verb
):
    for delay in 0, 0.002, 0.01:
        connection = connect_to(lasting_peer, front, transport)
        moment = time.monotonic() + delay
        lasting_peer.start(lambda my, moment: end_at(my.connection, moment, their_verb), moment)
        _, error, ours = end_at(connection, moment, "abort")
        _, their_error, theirs = lasting_peer.result()
        assert error is None
        assert their_error is None or type(their_error) is ferrule.PeerLost
        for got, ending in ours, theirs:
            assert got == EXPECTED[: len(got)]
            assert ending in (ferrule.Closed, ferrule.PeerLost)


@pytest.mark.parametrize("activity", [read_to_the_end, send_until_refused])
def test_abort_is_closed_here_and_peer_lost_there(front, transport, lasting_peer, activity):
    other = read_to_the_end if activity is send_until_refused else send_until_refused
    connection = connect_to(lasting_peer, front, transport)
    lasting_peer.start(lambda my: other(my.connection))
    ours = background(activity, connection)
    counts = "messages_sent", "messages_received"
    kit.eventually(lambda: sum(connection.stats()[name] for name in counts) > len(SIZES))
    connection.abort()
    assert ours.result(PATIENCE)[1] is ferrule.Closed
    assert lasting_peer.result()[1] is ferrule.PeerLost


def test_close_that_times_out_aborts_and_says_so(front, transport, lasting_peer):
    connection = connect_to(lasting_peer, front, transport, max_buffered=KiB)
    send = connection.isend(bytes(MiB))
    with pytest.raises(TimeoutError, match="aborted"):
        connection.close(timeout=0.05)
    assert type(error_of(send.wait, timeout=0)) is ferrule.Closed
    lasting_peer.call(lambda my: kit.eventually(lambda: my.connection.closed))
    assert lasting_peer.call(lambda my: read_to_the_end(my.connection)) == ([], ferrule.PeerLost)


def test_close_fails_if_the_peer_dies_before_it_has_everything(front):
    with front.listen(kit.LOOPBACK) as listener, raw.RawClient(listener.address, "tcp") as deaf:
        connection = listener.accept(timeout=PATIENCE)
        for _ in range(12):  # more than its socket holds, and less than ours does
            connection.send(bytes(60_000), timeout=PATIENCE)
        closing = background(connection.close, timeout=None)
        kit.eventually(lambda: connection.closed)
        deaf.sock.close()
        assert type(closing.exception(PATIENCE)) is ferrule.PeerLost


def test_flush_fails_with_the_send_that_it_waits_for(front):
    with front.listen(kit.LOOPBACK) as listener, raw.RawClient(listener.address, "tcp") as closer:
        connection = listener.accept(timeout=PATIENCE)
        send, flushing = connection.isend(bytes(2 * MiB)), background(connection.flush)
        time.sleep(0.05)
        closer.write(raw.frame(raw.CLOSE))
        assert type(flushing.exception(5)) is type(error_of(send.wait)) is ferrule.Closed


def test_gets_from_a_closing_peer_hold_up_neither_side(front, transport):
    client, server = kit.pair(front, transport, max_buffered=MiB)
    key = server.expose(bytes(8)).key
    server.isend(payload(1, 2 * MiB))
    closing = background(server.close, timeout=PATIENCE)
    kit.eventually(lambda: server.closed)
    gets = [client.iget(key, bytearray(8)) for _ in range(300)]
    expected = type(None) if transport == "rdma" else ferrule.Closed  # the device serves those
    assert {type(error_of(get.wait, timeout=5)) for get in gets} == {expected}
    assert read_to_the_end(client) == ([1], ferrule.Closed)
    closing.result(PATIENCE)


def test_loss_is_prompt_with_a_long_queue_around_an_unfinished_message():
    def attempt():
        client, server = kit.pair(ferrule, "tcp")
        for number in range(50_001):
            client.isend(bytes(70 * MiB) if number == 25_000 else b"x")
        client.send(b"", tag=2)
        server.recv(tag=2, timeout=PATIENCE)
        start = time.monotonic()
        client.abort()
        assert type(error_of(server.recv, tag=1)) is ferrule.PeerLost
        return time.monotonic() - start

    kit.quickest(attempt, 0.1)


def test_stopped_peer_gets_everything_after_the_closer_has_died(transport, peer):
    def connect(my, address):
        my.connection = ferrule.connect(address, transports=[transport])

    def send_and_close(my):
        for number in range(20):
            my.connection.send(payload(number, KiB))
        return type(error_of(my.connection.close, timeout=5 if kit.GUEST else 0.3))

    address = peer.call(kit.listen_in, transport)
    peer.start(kit.accept_in)
    with Puppet() as reader:
        reader.call(connect, address)
        peer.result()
        reader.stop()
        assert peer.call(send_and_close) is TimeoutError  # since nothing confirms the close
        peer.kill()
        peer.process.wait()
        reader.resume()
        reader.call(lambda my: error_of(my.connection.send, b"crossing"))
        outcome = reader.call(lambda my: read_to_the_end(my.connection))
    assert outcome == (list(range(20)), ferrule.Closed)


def test_large_message_arrives_whole_while_its_sender_is_stopped(front, peer):
    """Over shared memory the receiver copies it alone, and nothing wakes it between rounds."""

    def send_and_stop(my):
        message = payload(7, 48 * MiB)
        my.send = my.connection.isend(message)
        os.kill(os.getpid(), signal.SIGSTOP)

    connection, buffer = connect_to(peer, front, "shm"), bytearray(48 * MiB)
    receive = connection.irecv_into(buffer)
    peer.start(send_and_stop)
    os.waitid(os.P_PID, peer.pid, os.WSTOPPED)
    tail = payload(7, 48 * MiB)[-64:]
    kit.eventually(lambda: buffer[-64:] == tail, "the copy stalled")
    peer.resume()
    assert receive.wait(timeout=PATIENCE) == 48 * MiB
    assert kit.number_of(buffer) == 7
