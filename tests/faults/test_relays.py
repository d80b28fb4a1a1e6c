"""Only the peer's own word counts, and an idle connection keeps a proxy from dropping it."""

import contextlib
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, background, error_of
from tests.faults.relay import Relay


@contextlib.contextmanager
def relayed(front, idle_limit=PATIENCE, **options):
    """The options are the client's alone."""
    with (
        ferrule.listen(f"tcp://{kit.LOOPBACK}") as listener,
        Relay(listener.address, idle_limit) as relay,
    ):
        accepting = background(listener.accept)
        client = front.connect(relay.address, **options)
        yield client, relay, accepting.result(PATIENCE)


@pytest.mark.parametrize("size", [1, kit.MiB])
def test_close_times_out_if_nothing_gets_past_the_relay(front, size):
    with relayed(front) as (client, relay, _):
        relay.cut = True
        client.send(bytes(size))
        assert type(error_of(client.flush, timeout=0.1)) is TimeoutError
        assert type(error_of(client.close, timeout=1.5 if size == 1 else 0.1)) is TimeoutError


@pytest.mark.parametrize("when", ["before", "during"])
def test_close_fails_if_the_relay_hangs_up_with_messages_undelivered(front, when):
    with relayed(front) as (client, relay, server):
        relay.cut = True
        client.send(b"swallowed")
        if when == "before":
            relay.close()
            kit.eventually(lambda: client.closed)
        closing = background(error_of, client.close)
        time.sleep(0.05)
        relay.close()
        assert type(closing.result(PATIENCE)) is ferrule.PeerLost
        assert type(error_of(server.recv, timeout=PATIENCE)) is ferrule.PeerLost


def test_close_through_a_healthy_relay_is_clean(front):
    with relayed(front) as (client, _, server):
        client.send(bytes(kit.MiB))
        client.close()
        assert server.recv(timeout=0) == bytes(kit.MiB)
        assert type(error_of(server.recv, timeout=PATIENCE)) is ferrule.Closed


def test_idle_connection_outlasts_an_idle_limit_of_half_peer_timeout():
    with contextlib.ExitStack() as stack:
        pairs = [
            stack.enter_context(relayed(kit.front_named(name), 1.5, peer_timeout=3))[::2]
            for name in kit.FRONTS * 2
        ]
        waiting = [background(client.recv, tag=1) for client, _ in pairs[:2]]
        time.sleep(3.2)
        assert not any(call.done() for call in waiting)
        for client, server in pairs:
            kit.round_trip(client, server)
            assert client.stats()["messages_sent"] == 1


@pytest.mark.parametrize("activity", ["idle", "sending"])
def test_silence_timeout_finds_a_host_lost_behind_the_relay(front, activity):
    def work():
        while activity == "sending":
            client.send(b"x")
            time.sleep(0.01)
        client.recv()

    with relayed(front, silence_timeout=0.5) as (client, relay, _):
        call = background(work)
        time.sleep(0.1)
        relay.cut, cut_at = True, time.monotonic()
        error = call.exception(PATIENCE)
    assert type(error) is ferrule.PeerLost
    assert "silence_timeout" in str(error)
    assert 0.45 < call.ended - cut_at < 5


def test_process_that_was_itself_stopped_does_not_blame_its_peer(transport, peer):
    address = peer.call(kit.listen_in, transport, {"silence_timeout": 0.4})
    peer.start(kit.accept_in)
    with ferrule.connect(address) as connection:
        peer.result()
        peer.stop()
        time.sleep(0.8)
        peer.resume()
        assert type(error_of(connection.recv, timeout=0.3)) is TimeoutError
