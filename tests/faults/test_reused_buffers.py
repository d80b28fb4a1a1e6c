"""A large buffer that the application has dropped serves again, and no other does."""

import os
import resource

import numpy as np
import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background, connect_to, payload

SIZE = 48 * MiB  # which malloc always takes from the kernel


def send_numbered(my, sizes):
    for number, size in enumerate(sizes):
        my.connection.send(payload(number, size))


def test_buffer_is_left_alone_while_anything_refers_to_it(front, transport, lasting_peer):
    keepers = [lambda message: message, memoryview, lambda message: np.frombuffer(message, "u1")]
    kept = {}
    with connect_to(lasting_peer, front, transport) as connection:
        lasting_peer.start(send_numbered, [2 * MiB] * 24)
        for number in range(24):
            message = connection.recv(timeout=PATIENCE)
            assert message == payload(number, 2 * MiB)
            if number % 4 == 0:
                kept[number] = keepers[number % 3](message)
            elif number % 4 == 1:
                del message[: MiB // 2]
            elif number % 8 == 2:
                message += b"longer"
        lasting_peer.result()
    assert [kit.number_of(bytes(message)) for message in kept.values()] == list(kept)


@pytest.mark.unsanitized
def test_loop_of_receives_takes_no_fresh_pages(transport, peer):
    def fewest_faults(my):
        client, server = kit.pair(ferrule, transport, max_buffered=0)
        data, counts = b"x" * SIZE, []
        for _ in range(10):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            sending = client.isend(data)
            message = server.recv(timeout=PATIENCE)
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
            sending.wait(timeout=PATIENCE)
            assert message == data
        return min(counts)

    assert peer.call(fewest_faults) < SIZE / (2 * MiB) / 2  # even huge pages would take twice that


@pytest.mark.unsanitized
@pytest.mark.parametrize("then", ["idles", "closes", "forks", "receives another size"])
def test_dropped_buffer_is_given_back(then, peer):
    def run(my):
        def freed():
            return kit.status("RssAnon") < before + SIZE * 3 // 4

        client, server = kit.pair(ferrule, "tcp", max_buffered=0)
        data = memoryview(b"x" * SIZE)
        before = kit.status("RssAnon")
        client.isend(data)
        message = server.recv(timeout=PATIENCE)
        assert not freed()
        if then == "forks":
            if not (child := os.fork()):
                del message
                os._exit(not freed())
            return os.waitpid(child, 0)[1] == 0
        if then == "closes":
            closing = background(client.close)
            server.close()
            closing.result(PATIENCE)
        del message
        if then == "receives another size":
            client.isend(data[:MiB])
            return server.recv(timeout=PATIENCE) == data[:MiB] and freed()
        return kit.eventually(freed)

    assert peer.call(run)
