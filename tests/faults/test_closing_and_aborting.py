"""Either side closes or aborts, or both do, with traffic in either direction."""

import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, SIZES, KiB, MiB, background, connect_to, error_of, payload
from tests.faults.puppet import Puppet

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


def test_stopped_peer_gets_everything_after_the_closer_has_died(transport, peer):
    def connect(my, address):
        my.connection = ferrule.connect(address)

    def send_and_close(my):
        for number in range(20):
            my.connection.send(payload(number, KiB))
        my.connection.close(timeout=PATIENCE)

    address = peer.call(kit.listen_in, transport)
    peer.start(kit.accept_in)
    with Puppet() as reader:
        reader.call(connect, address)
        peer.result()
        reader.stop()
        peer.call(send_and_close)
        peer.kill()
        peer.process.wait()
        reader.resume()
        reader.call(lambda my: error_of(my.connection.send, b"crossing"))
        outcome = reader.call(lambda my: read_to_the_end(my.connection))
    assert outcome == (list(range(20)), ferrule.Closed)


def test_large_message_arrives_whole_while_its_sender_is_stopped(front, peer):
    """Over shared memory the receiver copies it alone, and nothing wakes it between rounds."""
    connection, buffer = connect_to(peer, front, "shm"), bytearray(48 * MiB)
    receive = connection.irecv_into(buffer)
    peer.call(lambda my: setattr(my, "send", my.connection.isend(payload(7, 48 * MiB))))
    peer.stop()
    kit.eventually(lambda: buffer[-64:] == payload(7, 48 * MiB)[-64:], "the copy stalled")
    peer.resume()
    assert receive.wait(timeout=PATIENCE) == 48 * MiB
    assert kit.number_of(buffer) == 7
