"""How members meet, and what they are told when they cannot."""

import gc
import pickle
import queue
import socket
import threading

import pytest

import ferrule
from tests.faults.kit import background, error_of, eventually, footprint
from tests.groups.members import PATIENCE, each, errors, free_address, open_group, threads


class Store(dict):
    set = dict.__setitem__


class BlockingStore:
    def __init__(self):
        self.value, self.is_set = None, threading.Event()

    def set(self, _key, value):
        self.value = value
        self.is_set.set()

    def get(self, _key):
        self.is_set.wait(PATIENCE)
        return self.value


def meet(group):
    with group:
        group.barrier()
        return group.address.host


def form_each(claims, timeout=PATIENCE):
    """The error of each (rank, size, options)."""
    with free_address() as address:
        return errors(
            claims,
            lambda c: ferrule.Group(address, rank=c[0], size=c[1], **{"timeout": timeout, **c[2]}),
        )


def test_members_start_in_any_order_and_the_address_is_free_afterwards(front):
    with free_address() as address:
        for _ in range(2):
            early = background(open_group, front, address, rank=1, size=2)
            first = open_group(front, address, rank=0, size=2)
            groups = [first, early.result(PATIENCE)]
            assert [(group.rank, group.size) for group in groups] == [(0, 2), (1, 2)]
            assert str(first.address) != address
            each(groups, meet)
            for group in groups if front != "blocking" else ():
                group.loop.close()


@pytest.mark.parametrize("host", [None, "127.0.0.1"])
def test_a_store_may_be_used_again_and_members_on_one_host_listen_on_loopback(host):
    for store in [Store()] * 2 + [BlockingStore()]:
        hosts = each(
            [2, 1, 0],
            lambda rank, store=store: meet(
                ferrule.Group(store=store, host=host, rank=rank, size=3)
            ),
        )
        assert hosts == ["127.0.0.1"] * 3


def test_a_store_that_blocks_or_fails_does_not_hang():
    store = BlockingStore()
    with pytest.raises(TimeoutError, match="rank 0 has not come"):
        ferrule.Group(store=store, rank=1, size=2, timeout=0.05)
    store.is_set.set()
    store.get = lambda key: queue.Queue().get_nowait()
    with pytest.raises(queue.Empty):
        ferrule.Group(store=store, rank=1, size=2)


@pytest.mark.parametrize("ranks", [(0, 1, 1), (0, 0, 1)])
def test_a_rank_that_is_claimed_twice_is_named_to_all(ranks):
    for error in form_each([(rank, 3, {}) for rank in ranks]):
        assert f"two members claim rank {ranks[1]}" in str(error)


def test_two_that_claim_rank_0_in_a_store_are_both_told():
    store = Store()
    for error in errors([0, 0], lambda rank: ferrule.Group(store=store, rank=0, size=2, timeout=4)):
        assert "two members claim rank 0" in str(error)


def test_differing_sizes_are_named_to_all():
    for error in form_each([(0, 3, {}), (1, 4, {}), (2, 3, {})]):
        assert "rank 0 has size=3, but rank 1, at 127.0.0.1, has size=4" in str(error)


def test_a_wrong_secret_is_named_and_ends_only_that_try():
    with free_address() as address:
        first = background(ferrule.Group, address, rank=0, size=2, secret="right")
        with pytest.raises(ferrule.AuthenticationError, match="secret"):
            ferrule.Group(address, rank=1, size=2, secret="wrong")
        each([ferrule.Group(address, rank=1, size=2, secret="right"), first.result(PATIENCE)], meet)


@pytest.mark.parametrize("impatient", [0, 1])
def test_a_member_that_never_comes_is_named_by_whoever_gives_up(impatient):
    with free_address() as address:
        patient = background(error_of, ferrule.Group, address, rank=1 - impatient, size=3)
        with pytest.raises(TimeoutError, match="rank 2 has not come"):
            ferrule.Group(address, rank=impatient, size=3, timeout=1.5)
        if impatient == 0:
            error = patient.result(PATIENCE)
            assert isinstance(error, TimeoutError) and "rank 2 has not come" in str(error)
        else:  # whose rank is free again
            each([1, 2], lambda rank: ferrule.Group(address, rank=rank, size=3))
            assert patient.result(PATIENCE) is None


def test_rank_0_is_named_if_it_never_comes():
    (error,) = form_each([(1, 2, {})], timeout=0.5)
    assert isinstance(error, TimeoutError) and "rank 0 has not come" in str(error)


def test_strangers_disturb_neither_the_meeting_nor_a_member():
    with free_address() as address:
        first = background(ferrule.Group, address, rank=0, size=2)
        for data in b"", b"[1]", b'[1,1,2,"token"]', b'[1,-1,2,""]', b"[" * 4000, b"7":
            with pytest.raises(ferrule.Rejected, match="a group is forming"):
                ferrule.connect(address, private_data=data, wait=True)
        groups = [ferrule.Group(address, rank=1, size=2), first.result(PATIENCE)]
    with pytest.raises(ferrule.Rejected, match="member of a group"):
        ferrule.connect(groups[0].address)
    each(groups, meet)


def test_an_address_that_something_else_holds_gives_the_system_error():
    with ferrule.listen("127.0.0.1:0") as listener:
        background(lambda: listener.next_request().reject())
        with pytest.raises(OSError, match="cannot listen"):
            ferrule.Group(listener.address, rank=0, size=2)


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        (ValueError, "rank must be below size", {"address": "127.0.0.1:1", "rank": 2}),
        (TypeError, "rank must be an integer", {"address": "127.0.0.1:1", "rank": "0"}),
        (ValueError, "port 0", {"address": "127.0.0.1:0", "rank": 0}),
        (TypeError, "an address, or a store", {"rank": 0}),
        (TypeError, "has set", {"store": {}, "rank": 0}),
        (TypeError, "unknown option", {"store": Store(), "rank": 0, "colour": 1}),
    ],
)
def test_bad_arguments(kind, text, arguments):
    with pytest.raises(kind, match=text):
        ferrule.Group(size=2, **arguments)


def test_repr_and_use_after_closing():
    with threads(2, transports=["tcp"]) as (group, other):
        assert repr(group) == f"<ferrule group: rank 0 of 2 at {group.address} over tcp, open>"
        with pytest.raises(TypeError, match="cannot be copied"):
            pickle.dumps(group)
        group.close()
        group.close()
        assert repr(group).endswith("closed>")
        for call in group.barrier, group.ibarrier, group.shrink, lambda: group.send(b"", 1):
            with pytest.raises(ferrule.Closed, match="the group is closed"):
                call()
        error_of(other.barrier)
        assert repr(other).endswith("broken: rank 0 has left>")
    unformed = ferrule.aio.Group(rank=0, size=1)
    assert repr(unformed) == "<ferrule group, not formed>"
    with pytest.raises(ferrule.Error, match="await it"):
        unformed.ibarrier()


def test_groups_that_are_closed_or_dropped_leave_nothing_behind():
    def member(address, rank, closes):
        group = ferrule.Group(address, rank=rank, size=2)
        group.ibarrier().wait()
        part = group.split(0).shrink()
        if closes:
            group.close(), part.close()
        return part.address

    def cycle(closes):
        with free_address() as address:
            return each(range(2), lambda rank: member(address, rank, closes))

    def is_refused(address):
        with socket.socket() as sock:
            return sock.connect_ex((address.host, address.port))

    cycle(True)
    gc.disable()
    try:
        before = footprint()
        for closes in (True, False) * 2:
            for address in cycle(closes):
                eventually(lambda address=address: is_refused(address))
    finally:
        gc.enable()
    eventually(lambda: all(footprint()[key] <= before[key] for key in ("descriptors", "threads")))
