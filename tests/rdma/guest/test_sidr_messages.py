"""Messages without a connection, on the real kernel."""

import asyncio
import contextlib
import logging
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule import sidr
from ferrule.sidr import _pacing, _receiving, _station, aio
from ferrule.sidr._protocol import Message, Receipt
from tests.rdma.guest import sidr_support
from tests.rdma.guest.sidr_support import ask_bare, losing, open_ids, packets_dropped
from tests.rdma.guest.support import (
    PATIENCE,
    A,
    B,
    call,
    eventually,
    kernel_resources,
    output_of,
    program,
)

bare, no_id_left = sidr_support.bare, sidr_support.no_id_left
pytestmark = [pytest.mark.provider("rxe"), pytest.mark.usefixtures("no_id_left")]
NEVER = {"retry_timeout": 1000}
HANDLED = Receipt.HANDLED.pack()


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:
        yield lambda host, **options: stack.enter_context(sidr.Messenger((host, 0), **options))


def inbox_of(messenger, id=0):
    messenger.on(id, (inbox := []).append)
    return inbox


def payload_in(request):
    return Message.unpack(request.private_data, "the sender").payload


def test_each_id_reaches_its_own_handler_with_the_exact_payload(make):
    sender, receiver = make(B), make(A)
    payloads = {0: b"", 7: b"a\0\0", 31: bytes(range(sidr.MAX_PAYLOAD))}
    inboxes = {id: inbox_of(receiver, id) for id in payloads}
    ids = open_ids()
    for id, payload in payloads.items():
        sender.send(receiver.address, id, payload)
    sender.flush(timeout=PATIENCE)
    assert inboxes == {id: [payload] for id, payload in payloads.items()}
    assert open_ids() == ids


def test_bad_arguments_raise_before_anything_is_sent(make, bare):
    sender = make(B, **NEVER)
    for send in (sender.send, sender.try_send):
        with pytest.raises(ferrule.MessageTooLarge, match="161 bytes"):
            send(bare.address, 0, bytes(sidr.MAX_PAYLOAD + 1))
        for id in (-1, 32):
            with pytest.raises(ValueError, match="0 to 31"):
                send(bare.address, id, b"")
    sender.flush(timeout=PATIENCE)
    assert bare.requests.empty()


def test_flush_reports_once_each_way_that_a_message_can_fail(make, bare):
    def fails(address, error, words):
        sender.send(address, 5, b"")
        with pytest.raises(error, match=words):
            sender.flush(timeout=PATIENCE)
        sender.flush(timeout=PATIENCE)

    sender = make(B)
    fails((A, 9), ConnectionRefusedError, "nobody is listening")
    fails(make(A).address, ferrule.Rejected, "no handler for id 5")
    with sidr.listen((A, 0)) as listener:
        fails(listener.address, ferrule.ProtocolError, "no ferrule Messenger")
    sender, ids = make(B, retry_timeout=0.05, retries=2), open_ids()
    fails(bare.address, ferrule.PeerLost, r"at try 3.*within 0\.2 s")
    assert len({bare.next().private_data for _ in range(3)}) == 1
    assert open_ids() == ids + 3  # the bare listener's


def test_what_is_no_message_is_rejected_and_harms_nothing(make):
    receiver = make(A)
    inbox, good = inbox_of(receiver), Message(0, b"ok", bytes(8), 0, 0, 60)
    for data in (b"", good._replace(id=32).pack(), good.pack()[:3] + b"\xff"):
        with pytest.raises(ferrule.Rejected):
            ask_bare(receiver.address, data)
    assert ask_bare(receiver.address, good.pack()).startswith(HANDLED)
    assert inbox == [b"ok"]


def test_sends_past_the_limit_wait_in_order_and_are_never_overtaken(make, bare):
    sender = make(B, max_outstanding=2, **NEVER)
    assert [sender.try_send(bare.address, 0, b"early") for _ in range(3)] == [True, True, False]
    held = [bare.next(), bare.next()]
    with pytest.raises(TimeoutError, match="room"):
        sender.send(bare.address, 0, b"withdrawn", timeout=0.05)
    waiting = [sender._start_send(bare.address, 0, b"%d" % number) for number in range(3)]
    for number in range(3):
        assert not waiting[number].finished
        assert not sender.try_send(bare.address, 0, b"pushy")
        bare.reply(held.pop(0), HANDLED)
        held.append(bare.next())
        assert payload_in(held[-1]) == b"%d" % number
        assert waiting[number].finished
    bare.reply(held[1], HANDLED)
    with pytest.raises(TimeoutError):
        sender.flush(timeout=0.05)
    bare.reply(held[0], HANDLED)
    sender.flush(timeout=PATIENCE)
    assert bare.requests.empty()


def test_burst_is_paced_without_waiting_for_a_silent_peer(make, bare, monkeypatch):
    monkeypatch.setattr(_pacing, "BURST", 2)
    monkeypatch.setattr(_station, "LINGER", 0)
    sender, began = make(B, **NEVER), time.monotonic()
    for _ in range(5):
        assert sender.try_send(bare.address, 0, b"")
    assert len({bare.next().private_data for _ in range(5)}) == 5
    assert time.monotonic() - began >= 2 * _pacing._PRESUMED_LOST


def test_message_that_the_kernel_delivers_twice_is_handled_once(make):
    sender, receiver = make(B, **NEVER), make(A)
    inbox = inbox_of(receiver)
    sender.send(receiver.address, 0, b"finds the way")
    sender.flush(timeout=PATIENCE)
    passive, arrivals = receiver._station._passive, []
    take, ids = passive.on_request, open_ids()
    passive.on_request = lambda request: (arrivals.append(request.peer_address), take(request))
    with losing(100, "veth0"):
        sender.send(receiver.address, 0, b"twice")
        eventually(lambda: len(inbox) == 2 and packets_dropped("veth0") and open_ids() <= ids + 1)
    sender.flush(timeout=PATIENCE)
    assert len(arrivals) >= 2
    assert len(set(arrivals)) == 1  # from one id, so the kernel repeated it
    assert inbox == [b"finds the way", b"twice"]


def test_sender_that_restarts_on_the_same_port_is_not_taken_for_a_repeat(make):
    receiver, address = make(A), (B, 0)
    inbox = inbox_of(receiver)
    for _ in range(3):
        with sidr.Messenger(address) as sender:
            address = sender.address
            sender.send(receiver.address, 0, b"same")
            sender.flush(timeout=PATIENCE)
    assert inbox == [b"same"] * 3


@pytest.mark.timeout(10 * PATIENCE)
def test_more_messages_than_may_be_outstanding_are_each_handled_once_despite_loss_both_ways(make):
    sender, receiver = make(B), make(A)
    inbox, payloads = inbox_of(receiver), [b"%04d" % number for number in range(1200)]
    with losing(10, "veth0", "veth1"):
        for payload in payloads:
            sender.send(receiver.address, 0, payload)
        sender.flush(timeout=9 * PATIENCE)
        assert sorted(inbox) == payloads
        assert min(packets_dropped("veth0"), packets_dropped("veth1")) > 60
    receiver.close()
    assert len(inbox) == 1200


def test_slow_handler_holds_the_sender_back_without_using_up_its_retries(make, monkeypatch, caplog):
    monkeypatch.setattr(_receiving, "BACKLOG_BYTES", 1)
    caplog.set_level(logging.DEBUG, "ferrule")
    sender, receiver = make(B, retry_timeout=0.05, retries=4), make(A)
    inbox, go_on = [], threading.Event()
    receiver.on(0, lambda payload: (inbox.append(payload), go_on.wait(PATIENCE)))
    for payload in (b"a", b"b", b"c"):
        sender.send(receiver.address, 0, payload)
    eventually(lambda: "try 7 of a message" in caplog.text)
    assert len(receiver._station.handlers._messages) == 1
    go_on.set()
    sender.flush(timeout=PATIENCE)
    assert sorted(inbox) == [b"a", b"b", b"c"]


def test_handlers_that_send_and_flush_to_each_other_do_not_deadlock(make):
    def relay(this, other):
        def handler(payload):
            if payload:
                this.send(other.address, 0, payload[1:])
                this.flush()
            done.put(payload)

        this.on(0, handler)

    left, right, done = make(A, max_outstanding=1), make(B, max_outstanding=1), queue.Queue()
    relay(left, right)
    relay(right, left)
    for _ in range(2):
        left.send(right.address, 0, b"xx")
        right.send(left.address, 0, b"xx")
    assert sorted(done.get(timeout=PATIENCE) for _ in range(12)) == sorted([b"", b"x", b"xx"] * 4)


def test_closing_a_sender_ends_every_waiter_and_leaves_no_id(bare, caplog):
    in_kernel = kernel_resources()["cm_id"]
    with ThreadPoolExecutor() as pool, sidr.Messenger((B, 0), 2, **NEVER) as sender:
        for _ in range(2):
            sender.send(bare.address, 0, b"")
        held = [bare.next(), bare.next()]
        waiters = [pool.submit(sender.send, bare.address, 0, b""), pool.submit(sender.flush)]
        eventually(lambda: sender._station.quota._flushes and sender._station.quota._waiting)
    for waiter in waiters:
        assert isinstance(waiter.exception(), ferrule.Closed)
    with pytest.raises(ferrule.Closed):
        sender.try_send(bare.address, 0, b"")
    assert "2 messages undelivered" in caplog.text
    call(lambda: [request.close() for request in held])
    assert kernel_resources()["cm_id"] <= in_kernel
    sender.close()


def test_closing_delivers_what_a_live_peer_takes(make, monkeypatch):
    monkeypatch.setattr(_station, "LINGER", PATIENCE)
    inbox = inbox_of(receiver := make(A))
    with sidr.Messenger((B, 0)) as sender:
        sender.send(receiver.address, 0, b"last words")
    assert inbox == [b"last words"]


@pytest.mark.parametrize("from_handler", [False, True])
def test_closing_a_receiver_runs_no_handler_afterwards_and_tells_the_sender(make, from_handler):
    def handler(payload):
        inbox.append(payload)
        go_on.wait(PATIENCE)
        if from_handler:
            receiver.close()

    sender, receiver, inbox, go_on = make(B, **NEVER), make(A), [], threading.Event()
    receiver.on(0, handler)
    ids = open_ids()
    for _ in range(5):
        sender.send(receiver.address, 0, b"")
    eventually(lambda: inbox and len(receiver._station.receiver._pending) == 5)
    if not from_handler:
        with pytest.raises(TimeoutError):
            receiver.close(timeout=0.05)  # it waits for the running handler
    go_on.set()
    with pytest.raises(ferrule.PeerLost, match="closed before it had handled"):
        sender.flush(timeout=PATIENCE)
    receiver.close()
    assert (len(inbox), len(sender._station.quota._failed)) == (1, 4)
    assert open_ids() < ids


def test_process_that_exits_after_a_send_still_delivers_it(make):
    inbox = inbox_of(receiver := make(A))
    code = f"""
from ferrule import _runtime, sidr
from ferrule.sidr import _station
_station.LINGER = _runtime.reactor.EXIT_DEADLINE = {PATIENCE}
sidr.Messenger("{B}:0").send("{receiver.address}", 0, b"bye")
"""
    with program(sys.executable, "-c", code) as process:
        output_of(process)
    assert inbox == [b"bye"]


def test_messages_work_from_asyncio():
    async def handler(payload):
        await asyncio.sleep(0.01)
        inbox.append((payload, asyncio.get_running_loop()))

    async def main():
        async with aio.Messenger((A, 0)) as receiver, await aio.Messenger((B, 0), 1) as sender:
            receiver.on(3, handler)
            assert sender.try_send(receiver.address, 3, b"a")
            await asyncio.gather(*(sender.send(receiver.address, 3, p) for p in (b"b", b"c")))
            await sender.flush()
            assert inbox == [(p, asyncio.get_running_loop()) for p in (b"a", b"b", b"c")]

    inbox = []
    asyncio.run(asyncio.wait_for(main(), PATIENCE))
