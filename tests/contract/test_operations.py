import os
import random
import signal

import pytest

import ferrule
from tests.contract.fronts import outcome, payload


def test_operations_finish_while_the_application_is_elsewhere(connection, remote):
    buffer = bytearray(600_000)
    receive = connection.irecv_into(buffer)
    send = connection.isend(payload(900_000))
    assert remote.call(lambda connection: connection.recv()) == payload(900_000)
    remote.call(lambda connection: connection.send(payload(600_000)) or connection.flush())
    assert buffer == payload(600_000)
    assert (receive.wait(), receive.wait(), send.wait()) == (600_000, 600_000, None)
    assert receive.done()
    assert not receive.cancel()


def test_wait_that_times_out_does_not_cancel(front, connection, remote):
    receive = connection.irecv()
    with pytest.raises(TimeoutError):
        receive.wait(timeout=0.01)
    with pytest.raises(TimeoutError):
        front.wait([receive], timeout=0.01)
    assert not receive.done()
    remote.call(lambda connection: connection.send(b"late"))
    assert receive.wait() == b"late"


def test_one_thread_serves_many_connections(front, serve, dial, remote):
    address = serve()
    remote.start(lambda listener, state: state.update(all=[listener.accept() for _ in range(10)]))
    receives = [dial(address).irecv() for _ in range(10)]
    for index in (7, 0, 9, 3, 3):
        remote.call(lambda state: state["all"][index].send(b"%d" % index))  # noqa: B023
        if receives[index]:
            assert front.wait(filter(None, receives)) == [receives[index]]
            assert receives[index].wait() == b"%d" % index
        receives[index] = None
    remote.call(lambda state: [connection.abort() for connection in state.pop("all")] and None)
    assert front.wait([]) == []


def test_cancelled_receive_hands_its_message_to_the_next(connection, remote):
    buffer = bytearray(4)
    first, second = connection.irecv_into(buffer), connection.irecv()
    assert first.cancel()
    assert first.done()
    remote.call(lambda connection: connection.send(b"only"))
    assert second.wait() == b"only"
    assert buffer == bytes(4)
    with pytest.raises(ferrule.Error, match="cancelled"):
        first.wait()


def test_timed_out_send_is_never_seen(connection, remote, large):
    os.kill(remote.process.pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, remote.process.pid, os.WSTOPPED)
        buffer = bytearray(payload(large))
        with pytest.raises(TimeoutError, match="will not see"):
            connection.send(buffer, timeout=0.1)
        buffer.clear()
    finally:
        os.kill(remote.process.pid, signal.SIGCONT)
    connection.send(b"next")
    assert remote.call(lambda connection: connection.recv()) == b"next"


def test_short_timeouts_on_both_sides_lose_and_repeat_nothing(route, connection, remote):
    count = 12 if route.transport == "rdma" else 120
    sizes = random.Random(1).choices([5, 3000, 70_000, 250_000, 1_200_000], k=count)

    @remote.start
    def sender(connection):
        for number, size in enumerate(sizes):
            limit = 1e-5
            while outcome(connection.send, payload(size, number), timeout=limit):
                limit *= 2

    for number, size in enumerate(sizes):
        limit, buffers = 1e-5, [bytearray(size)]
        while (got := outcome(connection.recv_into, buffers[-1], timeout=limit)) == "TimeoutError":
            buffers[-1][:] = bytes(size)
            buffers.append(bytearray(size))
            limit *= 2
        assert (got, buffers.pop()) == (size, payload(size, number))
        assert all(buffer == bytes(size) for buffer in buffers), "a given-back buffer was written"
    sender.result()
    remote.call(lambda connection: connection.close())
    assert outcome(connection.recv) == "Closed"
