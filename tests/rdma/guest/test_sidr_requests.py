"""One-shot requests, on the real kernel."""

import asyncio
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule import sidr
from ferrule._transports.rdma import endpoints
from ferrule._transports.rdma import sidr as transport
from ferrule._transports.rdma.rdmacm import Event
from ferrule.sidr import _exchange, aio
from tests.rdma.guest import sidr_support
from tests.rdma.guest.sidr_support import ask_bare, open_ids
from tests.rdma.guest.support import PATIENCE, PLAIN, A, B, call, eventually, kernel_resources

bare, no_id_left = sidr_support.bare, sidr_support.no_id_left
pytestmark = pytest.mark.usefixtures("no_id_left")
rxe = pytest.mark.provider("rxe")
NOBODY = (A, 9)


@pytest.fixture
def listener():
    with sidr.listen((A, 0)) as listener:
        yield listener


@pytest.fixture
def client():
    with sidr.Client(source=B) as client:
        yield client


@rxe
@pytest.mark.parametrize("sizes", [(0, 0), (sidr.MAX_REQUEST, sidr.MAX_REPLY)])
def test_request_and_reply_keep_their_length_and_make_no_queue_pair(listener, client, sizes):
    question, answer = (bytes(range(size))[::-1] for size in sizes)
    pairs = kernel_resources()["qp"]
    operation = client.irequest(listener.address, question)
    request = listener.next_request(timeout=PATIENCE)
    assert (request.private_data, request.peer_address.host) == (question, B)
    assert kernel_resources()["qp"] <= pairs
    with pytest.raises(ferrule.MessageTooLarge):
        request.accept(bytes(sidr.MAX_REPLY + 1))
    request.accept(answer)
    assert ferrule.wait([operation], timeout=PATIENCE) == [operation]
    assert operation.wait() == answer


@rxe
def test_bytes_on_the_wire_have_the_header_of_ucx(listener, client, bare):
    operation = client.irequest(bare.address, b"abc")
    request = bare.next()
    assert request.private_data == b"\x03\x00abc".ljust(180, b"\0")
    bare.reply(request, b"\x02\x00hidden")
    assert operation.wait(timeout=PATIENCE) == b"hi"
    with pytest.raises(ferrule.Rejected) as refusal:
        ask_bare(listener.address, b"\xb3\x00")  # one byte more than there can be
    assert refusal.value.private_data == b"\x00\xe9".ljust(136, b"\0")


@rxe
def test_rejection_is_told_from_nobody_listening_and_from_a_dropped_request(listener, client, bare):
    operation = client.irequest(listener.address)
    listener.next_request(timeout=PATIENCE).reject(b"x" * sidr.MAX_REPLY)
    with pytest.raises(ferrule.Rejected) as refusal:
        operation.wait(timeout=PATIENCE)
    assert refusal.value.private_data == b"x" * sidr.MAX_REPLY
    with pytest.raises(ConnectionRefusedError, match="nobody is listening") as refusal:
        client.request(NOBODY, timeout=PATIENCE)
    assert not isinstance(refusal.value, ferrule.Rejected)
    operation = client.irequest(bare.address)
    call(bare.next().close)
    with pytest.raises(ferrule.PeerLost, match="dropped the request"):
        operation.wait(timeout=PATIENCE)


@rxe
def test_listener_tells_why_it_cannot_bind(listener):
    assert listener.address.port
    with pytest.raises(OSError, match="in use") as busy:
        sidr.listen(listener.address)
    assert busy.value.errno == errno.EADDRINUSE
    with pytest.raises(OSError, match=r"203\.0\.113\.77") as foreign:
        sidr.listen("203.0.113.77:0")
    assert foreign.value.errno == errno.EADDRNOTAVAIL
    with pytest.raises(ferrule.TransportUnavailable, match="no RDMA device"):
        sidr.listen((PLAIN, 0))


@rxe
def test_full_backlog_makes_the_client_ask_again(client):
    with sidr.listen((A, 0), backlog=1) as listener:
        first = client.irequest(listener.address, b"first")
        eventually(lambda: listener._listener.full)
        with pytest.raises(ferrule.Rejected) as refusal:
            ask_bare(listener.address, b"")
        assert refusal.value.private_data[:2] == b"\x00\xfe"
        second = client.irequest(listener.address, b"second")
        eventually(lambda: "backlog" in second._operation.step)
        for operation in (first, second):
            request = listener.next_request(timeout=PATIENCE)
            request.accept(request.private_data)
            assert operation.wait(timeout=PATIENCE) == request.private_data


@rxe
def test_requests_that_fail_to_start_or_are_abandoned_give_their_place_back(listener):
    with sidr.Client(1, source=B) as client:
        abandoned = client.irequest(listener.address, b"abandoned")
        unsent = client.irequest(listener.address, b"unsent")
        hopeless = client.irequest("[::1]:9")  # not of the source's family
        last = client.irequest(listener.address, b"last")
        unanswered = listener.next_request(timeout=PATIENCE)
        with pytest.raises(TimeoutError, match="place in the quota"):
            client.request(listener.address, b"late", timeout=0.05)
        assert unsent.cancel() and abandoned.cancel()
        request = listener.next_request(timeout=PATIENCE)
        assert request.private_data == b"last"
        unanswered.accept(b"too late")
        request.accept(b"done")
        assert last.wait(timeout=PATIENCE) == b"done"
        with pytest.raises(OSError, match="address family"):
            hopeless.wait()
        client.flush(timeout=PATIENCE)


@rxe
def test_flush_waits_for_earlier_requests_alone_and_gives_their_outcome(listener, client):
    earlier = client.irequest(listener.address)
    request = listener.next_request(timeout=PATIENCE)
    with pytest.raises(TimeoutError):
        client.flush(timeout=0.05)
    flush = client._start_flush()
    later = client.irequest(listener.address)
    request.reject(b"no")
    eventually(lambda: flush.finished)
    assert earlier.done() and not later.done()
    assert flush.error.private_data == b"no"
    listener.accept(timeout=PATIENCE)
    client.flush(timeout=PATIENCE)
    assert later.done()


@rxe
def test_resolving_an_address_or_a_route_has_a_timeout(client, monkeypatch):
    monkeypatch.setattr(endpoints.Tuning, "address_timeouts", lambda _: [20, 50])
    with pytest.raises(ferrule.PeerLost, match=r"resolving the address.*timed out"):
        client.request("203.0.113.77:9", timeout=PATIENCE)
    monkeypatch.undo()

    # RoCE finds a route without asking anyone, so the kernel's report is replaced.
    def time_out(endpoint, event, report):
        if event is Event.ROUTE_RESOLVED:
            event, report = Event.ROUTE_ERROR, report._replace(status=-errno.ETIMEDOUT)
        handle(endpoint, event, report)

    handle = endpoints.Endpoint.handle
    monkeypatch.setattr(endpoints.Endpoint, "handle", time_out)
    with pytest.raises(ferrule.PeerLost, match=r"resolving the route.*timed out"):
        client.request(NOBODY, timeout=PATIENCE)


@rxe
@pytest.mark.timeout(10 * PATIENCE)
def test_a_thousand_requests_keep_to_their_quota_start_in_order_and_all_end(listener, monkeypatch):
    started, in_progress, peaks = [], set(), []
    queued = threading.Event()

    def create_id(manager, owner, port_space):
        in_progress.add(made := real_create(manager, owner, port_space))
        peaks.append(len({manager.owners[id.handle] for id in in_progress}))
        return made

    def destroy_id(manager, id):
        in_progress.discard(id)
        real_destroy(manager, id)

    def request(reactor, address, source, data, set_step):
        started.append(int(data))
        return real_request(reactor, address, source, data, set_step)

    def serve():
        queued.wait(PATIENCE)
        for request in listener:
            number = int(request.private_data)
            if number % 10 == 1:
                request.reject(request.private_data)
            elif number % 10 == 2:
                operations[number].cancel()
            else:
                request.accept(request.private_data)

    real_create, real_destroy = endpoints.Manager.create_id, endpoints.Manager.destroy_id
    real_request = _exchange.request
    monkeypatch.setattr(endpoints.Manager, "create_id", create_id)
    monkeypatch.setattr(endpoints.Manager, "destroy_id", destroy_id)
    monkeypatch.setattr(_exchange, "request", request)
    with ThreadPoolExecutor() as pool, listener, sidr.Client(quota=8, source=B) as client:
        server = pool.submit(serve)
        operations = [
            client.irequest(NOBODY if number % 10 == 3 else listener.address, b"%d" % number)
            for number in range(1000)
        ]
        queued.set()
        with pytest.raises(ferrule.Rejected) as first_failure:
            client.flush(timeout=9 * PATIENCE)
    server.result()
    assert first_failure.value.private_data == b"1"
    assert (max(peaks), in_progress) == (8, set())
    assert started == list(range(1000))
    for number, operation in enumerate(operations):
        if failure := {1: "rejected", 2: "cancelled", 3: "nobody is listening"}.get(number % 10):
            with pytest.raises(OSError, match=failure):
                operation.wait(timeout=0)
        else:
            assert operation.wait(timeout=0) == b"%d" % number


@rxe
def test_closing_ends_every_waiter_and_leaves_no_id():
    ids, in_kernel = open_ids(), kernel_resources()["cm_id"]
    with ThreadPoolExecutor() as pool, sidr.listen((A, 0)) as listener:
        with sidr.Client(2, source=B) as client:
            operations = [client.irequest(listener.address) for _ in range(5)]
            held = [listener.next_request(timeout=PATIENCE) for _ in range(2)]
            waiters = [pool.submit(client.request, listener.address), pool.submit(client.flush)]
            eventually(lambda: client._quota._flushes)
        assert open_ids() == ids + 1 + len(held)
        waiters.append(pool.submit(listener.next_request))
    for wait in [operation.wait for operation in operations] + [w.result for w in waiters]:
        with pytest.raises(ferrule.Closed):
            wait(timeout=PATIENCE)
    with pytest.raises(ferrule.Closed):
        client.irequest(listener.address)
    assert open_ids() == ids
    assert kernel_resources()["cm_id"] <= in_kernel


@rxe
def test_requests_work_from_asyncio():
    async def main():
        async with await aio.listen((A, 0)) as listener, aio.Client(1, source=B) as client:
            abandoned = asyncio.create_task(client.request(listener.address, b"one"))
            held = await listener.next_request()
            operation = client.irequest(listener.address, b"two")
            abandoned.cancel()
            async for request in listener:
                await request.accept(request.private_data.upper())
                break
            await client.flush()
            assert (held.private_data, await operation.wait()) == (b"one", b"TWO")

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.provider("siw")
def test_iwarp_is_refused_for_having_no_sidr(client, monkeypatch):
    def refused(use, *args):
        with pytest.raises(ferrule.TransportUnavailable, match=r"siw.*iWARP has no.*SIDR"):
            use(*args)

    for host in (A, "0.0.0.0"):
        refused(sidr.listen, (host, 0))
        refused(sidr.Messenger, (host, 0))
    refused(client.request, NOBODY)
    # As on a machine that has another kind of device as well.
    monkeypatch.setattr(transport.sysfs, "names", lambda: ["mlx5_0", "siw0", "siw1"])
    refused(sidr.listen, (A, 0))
    refused(client.request, NOBODY)
