"""A name stands for all of its addresses, with the RDMA connection manager too."""

import threading

import pytest

import ferrule
from ferrule import sidr
from ferrule.compat import ucx, verbs
from tests.faults.kit import background
from tests.opening.names import NAME, resolve_to
from tests.rdma.guest.support import PATIENCE, PLAIN, A, B, eventually, is_listening

SILENT = A.rpartition(".")[0] + ".77"  # on the guest's own link, where nobody has it

each_api = pytest.mark.parametrize("api", [ferrule, verbs, ucx], ids=lambda api: api.__name__)


def host_reached(api, listener, host):
    dialing = background(api.connect, f"rdma://{host}:{listener.address.port}")
    with listener.accept(timeout=PATIENCE), dialing.result(PATIENCE) as client:
        return client.peer_address.host


@each_api
def test_connect_gets_past_addresses_that_are_silent_plain_or_refusing(api, monkeypatch):
    resolve_to(monkeypatch, SILENT, PLAIN, B, A)
    with api.listen(f"rdma://{A}:0") as listener:
        assert host_reached(api, listener, NAME) == A
    resolve_to(monkeypatch, B, A)
    with pytest.raises(ConnectionRefusedError, match=f"tried {B}: refused; {A}: refused"):
        api.connect(f"rdma://{NAME}:{listener.address.port}")


@each_api
def test_listener_has_every_address_that_has_a_device(api, monkeypatch):
    resolve_to(monkeypatch, "127.0.1.1", PLAIN, SILENT, A, B)
    with api.listen(f"rdma://{NAME}:0") as listener:
        assert listener.address.host == A
        assert [host_reached(api, listener, host) for host in (A, B)] == [A, B]
    eventually(lambda: not is_listening(listener.address.port))


def test_tcp_listener_names_an_address_that_other_hosts_can_use(monkeypatch):
    resolve_to(monkeypatch, "127.0.1.1", A)
    with ferrule.listen(f"{NAME}:0") as listener:
        assert listener.address.host == A


def test_rejection_is_final(monkeypatch):
    resolve_to(monkeypatch, A, B)
    with ferrule.listen(f"rdma://{NAME}:0") as listener:
        dialing = background(ferrule.connect, f"rdma://{NAME}:{listener.address.port}")
        listener.next_request(timeout=PATIENCE).reject(b"no")
        assert dialing.exception(PATIENCE).private_data == b"no"


@pytest.mark.provider("rxe")
def test_requests_and_messages_find_the_address_that_answers(monkeypatch):
    resolve_to(monkeypatch, SILENT, B, A)
    with sidr.listen(f"{A}:0") as listener, sidr.Client() as client:
        asking = client.irequest((NAME, listener.address.port))
        listener.next_request(timeout=PATIENCE).accept(b"here")
        assert asking.wait(timeout=PATIENCE) == b"here"
    with sidr.Messenger(f"{A}:0") as receiver, sidr.Messenger("0.0.0.0:0") as sender:
        handled = threading.Event()
        receiver.on(1, lambda payload: handled.set())
        sender.send((NAME, receiver.address.port), 1, b"")
        sender.flush(timeout=PATIENCE)
        assert handled.wait(PATIENCE)
