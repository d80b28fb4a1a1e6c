"""TLS over RDMA that met over TCP."""

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, error_of, payload


@pytest.mark.parametrize("encrypt", [True, False])
def test_messages_and_gets_arrive_and_zero_copy_needs_encrypt_false(encrypt):
    client, server = kit.pair(ferrule, "rdma", secret="word", encrypt=encrypt)
    with client, server:
        assert (client.transport, client.encrypted, server.encrypted) == ("rdma", encrypt, encrypt)
        for size in 8, 40_000, 2 * MiB + 1:
            kit.round_trip(client, server, size)
        region, into = server.expose(payload(2, MiB)), bytearray(MiB)
        client.get(region.key, into, timeout=PATIENCE)
        assert into == payload(2, MiB)
        assert ("encrypt=False" in (client.stats()["slow_path"] or "")) == encrypt


def test_sends_that_returned_arrive_and_those_that_timed_out_do_not():
    client, server = kit.pair(ferrule, "rdma", secret="word")
    sent = [
        number
        for number in range(40)
        if not error_of(client.send, payload(number, 200_000), timeout=0.002 * number)
    ]
    client.close(timeout=PATIENCE)
    got = []
    while not (error := error_of(lambda: got.append(kit.number_of(server.recv(timeout=PATIENCE))))):
        pass
    assert (got, type(error)) == (sent, ferrule.Closed)
