"""Exit waits for a peer that is taking data, not for one that is not, and says what it gives up."""

import sys
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, KiB, MiB, background, payload
from tests.faults.programs import read_to_the_end
from tests.faults.puppet import Puppet


def dial(my, address):
    my.connection = ferrule.connect(address)


def start_sends(my, count, size):
    for number in range(count):
        my.connection.isend(payload(number, size))


def fill_the_link(my):
    count = 0
    while not kit.error_of(my.connection.send, payload(count, 10 * KiB), timeout=0.1):
        count += 1
    return count


def numbers_read(my):
    messages, reason = read_to_the_end(my.connection)
    return [kit.number_of(message) for message in messages], reason


def joined(sender, receiver, transport, **options):
    address = receiver.call(kit.listen_in, transport, options)
    receiver.start(kit.accept_in)
    sender.call(dial, address)
    receiver.result()


def on_each_transport(case):
    """At once, since each takes seconds."""
    for call in [background(case, transport) for transport in kit.TRANSPORTS]:
        call.result(2 * PATIENCE)


def test_exit_waits_for_as_long_as_the_peer_takes_data(capfd):
    def read_slowly(my):
        numbers = []
        for _ in range(5):
            time.sleep(1)
            numbers.append(kit.number_of(my.connection.recv()))
        return numbers

    def case(transport):
        with Puppet() as sender, Puppet() as receiver:
            joined(sender, receiver, transport, max_buffered=0)
            sender.call(start_sends, 7, 300 * KiB)
            sender.process.stdin.close()
            assert receiver.call(read_slowly) == [0, 1, 2, 3, 4]
            assert receiver.call(numbers_read) == ([5, 6], None)
            assert sender.process.wait(PATIENCE) == 0

    on_each_transport(case)
    assert capfd.readouterr().err == ""


def test_exit_says_what_it_gives_up_and_the_peer_sees_no_clean_end(capfd):
    def case(transport, stopped):
        with Puppet() as sender, Puppet() as receiver:
            joined(sender, receiver, transport, max_buffered=64 * MiB if stopped else 0)
            if stopped:
                receiver.stop()
            sender.call(start_sends, 2, 30 * MiB)
            started = time.monotonic()
            assert sender.exit() == 0
            assert time.monotonic() - started < 9
            receiver.resume()
            assert receiver.call(numbers_read) == ([], "")

    calls = [background(case, each, stopped) for each in kit.TRANSPORTS for stopped in (0, 1)]
    for call in calls:
        call.result(2 * PATIENCE)
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == len(calls)
    assert all("not everything has reached" in line and "127.0.0.1" in line for line in lines)


def test_peer_that_talks_but_takes_nothing_does_not_hold_up_exit(capfd):
    def beat(my):
        for _ in range(PATIENCE * 5):
            my.connection.flush()
            time.sleep(0.2)

    def case(transport):
        with Puppet() as sender, Puppet() as receiver:
            joined(sender, receiver, transport, max_buffered=0)
            sender.call(start_sends, 1, 100)
            receiver.start(beat)
            sender.process.stdin.close()
            assert sender.process.wait(15) == 0

    on_each_transport(case)
    assert capfd.readouterr().err.count("not everything has reached") == len(kit.TRANSPORTS)


@pytest.mark.parametrize("full, status", [(False, 0), (False, 3), (True, 0)])
def test_exit_leaves_what_was_sent_to_a_stopped_peer_that_talks(transport, full, status, capfd):
    def talk_and_read(my):
        kit.error_of(my.connection.send, b"is anyone there?")
        return numbers_read(my)

    with Puppet() as sender, Puppet() as receiver:
        joined(sender, receiver, transport, silence_timeout=30)
        receiver.stop()
        count = sender.call(fill_the_link) if full else 3
        if not full:
            sender.call(start_sends, count, 100)
        started = time.monotonic()
        sender.start(lambda my: sys.exit(status))
        assert sender.process.wait(PATIENCE) == status
        assert time.monotonic() - started < 4
        receiver.start(talk_and_read)
        receiver.resume()
        numbers, reason = receiver.result()
    assert numbers == list(range(count))
    if said := capfd.readouterr().err:  # a link that is full may have no room for the end
        assert (full, reason, "not the clean end" in said) == (True, "", True)
    else:
        assert reason == ("SystemExit" if status else None)


def test_reading_does_not_reset_a_sender_that_left_without_a_word(transport):
    """Over TCP much is still in the dead sender's kernel, which would drop it at any frame."""

    with Puppet() as sender, Puppet() as receiver:
        joined(sender, receiver, transport, max_buffered=8 * MiB, peer_timeout=1)
        receiver.stop()
        count = sender.call(fill_the_link)
        sender.kill()
        sender.process.wait()
        time.sleep(0.5)  # so that a keepalive is due
        receiver.start(numbers_read)
        receiver.resume()
        assert receiver.result() == (list(range(count)), "")
