import errno
import threading
import time

import pytest

import ferrule
from tests.contract.fronts import outcome, payload


def test_private_data_goes_both_ways_at_its_full_size(route, serve, dial, remote):
    size = 40 if route.direct else 4096
    address = serve()

    @remote.start
    def server(listener, state):
        request = listener.next_request()
        state["connection"] = connection = request.accept(payload(size, 2))
        ports = request.peer_address.port, connection.local_address.port
        return request.private_data, connection.private_data, connection.transport, ports

    connection = dial(address, private_data=payload(size, 1))
    ports = connection.local_address.port, connection.peer_address.port
    assert server.result() == (payload(size, 1), payload(size, 1), route.transport, ports)
    assert connection.private_data == payload(size, 2)
    assert connection.transport == connection.stats()["transport"] == route.transport
    assert not connection.closed


def test_reject_carries_its_reason(serve, dial, remote):
    address = serve()
    remote.start(lambda listener: listener.next_request().reject(b"please\0upgrade") and None)
    with pytest.raises(ferrule.Rejected) as caught:
        dial(address)
    remote.result()
    assert caught.value.private_data == b"please\0upgrade"
    assert isinstance(caught.value, ConnectionRefusedError)
    assert "\0" not in str(caught.value)


def test_dropped_request_is_rejected(serve, dial, remote):
    address = serve()
    remote.start(lambda listener: listener.next_request() and None)
    with pytest.raises(ferrule.Rejected):
        dial(address)
    remote.result()


def test_request_left_when_the_listener_closes_is_rejected(serve, dial, remote):
    address = serve()

    @remote.start
    def server(listener):
        request = listener.next_request()
        listener.close()
        return outcome(request.accept), outcome(listener.accept), list(listener)

    with pytest.raises(ferrule.Rejected):
        dial(address)
    assert server.result() == ("Closed", "Closed", [])


def test_nobody_listening_is_not_a_rejection(serve, dial, remote):
    address = serve()
    remote.call(lambda listener: listener.close() and None)
    with pytest.raises(ConnectionRefusedError) as caught:
        dial(address)
    assert not isinstance(caught.value, ferrule.Rejected)


def test_requests_may_be_answered_in_any_order(route, front, remote):
    with front.listen(route.address, **route.options) as listener:
        address, options = str(listener.address), {"source": route.source, **route.options}

        @remote.start
        def clients():
            answers = {}

            def call(name):
                try:
                    with ferrule.connect(address, private_data=name, **options) as connection:
                        answers[name] = connection.private_data
                except ferrule.Rejected as error:
                    answers[name] = b"no " + error.private_data

            threads = [threading.Thread(target=call, args=(name,)) for name in (b"a", b"b", b"c")]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            return answers

        requests = {r.private_data: r for _, r in zip(range(3), listener, strict=False)}
        requests[b"c"].accept(b"C").close()
        requests[b"a"].reject(b"A")
        requests[b"b"].accept(b"B").close()
        assert clients.result() == {b"a": b"no A", b"b": b"B", b"c": b"C"}
        with pytest.raises(ferrule.Error, match="answered already"):
            requests[b"a"].accept()


def test_unanswered_connect_times_out_and_the_listener_carries_on(serve, dial, remote):
    address = serve()
    with pytest.raises(TimeoutError, match=r"timed out after 0\.5 s"):
        dial(address, timeout=0.5, private_data=b"early")

    @remote.start
    def server(listener, state):
        for request in listener:
            if request.private_data == b"late":
                state["connection"] = request.accept(b"yes")
                return

    assert dial(address, private_data=b"late").private_data == b"yes"
    server.result()


def test_timed_out_accept_loses_no_client(serve, dial, remote):
    address = serve()

    @remote.start
    def server(listener, state):
        for _ in range(100_000):
            if not isinstance(connection := outcome(listener.accept, timeout=0.0002), str):
                state["connection"] = connection
                return bytes(connection.recv())

    dial(address).send(b"here")
    assert server.result() == b"here"


def test_private_data_that_is_too_long_is_refused_and_the_request_stays(serve, dial, remote):
    address = serve()
    with pytest.raises(ferrule.MessageTooLarge):
        dial(address, private_data=bytes(4097))

    @remote.start
    def server(listener, state):
        request = listener.next_request()
        refusals = [outcome(answer, bytes(4097)) for answer in (request.accept, request.reject)]
        state["connection"] = request.accept(b"fits")
        return refusals

    assert dial(address).private_data == b"fits"
    assert server.result() == ["MessageTooLarge"] * 2


def test_busy_port_keeps_its_errno_and_is_free_again_after_a_close(route, front, remote):
    with front.listen(route.address, **route.options) as listener:
        address, options = str(listener.address), {"source": route.source, **route.options}
        with pytest.raises(OSError) as caught:
            front.listen(address, **route.options)
        assert caught.value.errno == errno.EADDRINUSE
        remote.start(lambda front: outcome(front.connect(address, **options).recv))
        listener.accept().close()
        assert remote.result() == "Closed"
    front.listen(address, **route.options).close()


@pytest.mark.parametrize("take", ["accept", "next_request"])
def test_polling_finds_a_client_that_is_waiting(serve, dial, remote, take):
    address = serve()

    @remote.start
    def server(listener, state):
        while isinstance(taken := outcome(getattr(listener, take), timeout=0), str):
            time.sleep(0.01)
        state["connection"] = taken if take == "accept" else taken.accept(timeout=0)

    dial(address, timeout=20)
    server.result()
