"""FERRULE_SECRET and FERRULE_TRANSPORTS are the defaults of their options."""

import pytest

import ferrule
from tests.faults.kit import FRONTS, LOOPBACK, PATIENCE, background, front_named


@pytest.fixture(params=FRONTS)
def front(request):
    return front_named(request.param)


def transport_to(front, listener, address=None, **options):
    dialing = background(front.connect, address or listener.address, **options)
    with listener.accept(timeout=PATIENCE), dialing.result(PATIENCE) as client:
        return client.transport


@pytest.mark.parametrize("default", [{}, {"secret": None}, {"spin": 0}])
def test_exported_secret_holds_for_both_sides(front, monkeypatch, default):
    monkeypatch.setenv("FERRULE_SECRET", "clé")
    with front.listen(LOOPBACK, **default) as listener:
        with pytest.raises(ferrule.AuthenticationError, match="client has no secret"):
            front.connect(listener.address, secret=False)
        assert transport_to(front, listener, **default) == "shm"
        monkeypatch.delenv("FERRULE_SECRET")
        assert transport_to(front, listener, secret="clé") == "shm"
        with pytest.raises(ferrule.AuthenticationError, match="client has no secret"):
            front.connect(listener.address, **default)


@pytest.mark.parametrize("secret", [False, "another"])
def test_argument_overrides_the_exported_secret(front, monkeypatch, secret):
    monkeypatch.setenv("FERRULE_SECRET", "exported")
    with front.listen(LOOPBACK, secret=secret) as listener:
        with pytest.raises(ferrule.AuthenticationError):
            front.connect(listener.address)
        assert transport_to(front, listener, secret=secret) == "shm"


def test_node_dials_with_the_secret_that_it_was_made_with(front, monkeypatch):
    monkeypatch.setenv("FERRULE_SECRET", "exported")
    with (
        front.Node(LOOPBACK) as guarded,
        front.Node(LOOPBACK) as friend,
        front.Node(LOOPBACK, secret=False) as first,
        front.Node(LOOPBACK, secret=False) as second,
    ):
        with pytest.raises(ferrule.AuthenticationError):
            first.connect(guarded.address)
        assert not first.connect(second.address).closed
        monkeypatch.setenv("FERRULE_SECRET", "changed")
        assert not friend.connect(guarded.address).closed


@pytest.mark.parametrize("call", [ferrule.listen, ferrule.connect, ferrule.Node])
@pytest.mark.parametrize(
    ("variable", "value", "address", "words"),
    [
        ("FERRULE_SECRET", "", "127.0.0.1:1", "FERRULE_SECRET is empty"),
        ("FERRULE_SECRET", "x", "rdma://127.0.0.1:1", "secret=False or unset FERRULE_SECRET"),
        ("FERRULE_TRANSPORTS", "tcp,udp", "127.0.0.1:1", "FERRULE_TRANSPORTS must list"),
    ],
)
def test_setting_that_cannot_be_honoured_raises(monkeypatch, call, variable, value, address, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=words):
        call(address)


@pytest.mark.parametrize(("value", "chosen"), [("tcp", "tcp"), (" tcp, shm", "tcp"), ("", "shm")])
def test_exported_transports_yield_to_an_argument_or_a_scheme(front, monkeypatch, value, chosen):
    with front.listen(LOOPBACK) as listener:
        monkeypatch.setenv("FERRULE_TRANSPORTS", value)
        assert transport_to(front, listener) == chosen
        assert transport_to(front, listener, transports=None) == chosen
        assert transport_to(front, listener, transports=["shm"]) == "shm"
        assert transport_to(front, listener, f"shm://{listener.address}") == "shm"


def test_exported_transports_limit_a_listener(front, monkeypatch):
    monkeypatch.setenv("FERRULE_TRANSPORTS", "tcp")
    with front.listen(LOOPBACK) as listener:
        assert transport_to(front, listener, transports=["shm", "tcp"]) == "tcp"
