"""Members that are real processes: many, on several hosts, killed, stopped and interrupted."""

import array
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import pytest

import ferrule
from tests.faults import hosts
from tests.faults.kit import error_of
from tests.faults.puppet import Puppet
from tests.groups import soak
from tests.groups.members import call_all, form, processes


def add_up(my, count=3):
    data = array.array("f", [my.group.rank + 1]) * count
    my.group.allreduce(data)
    assert data.count(data[0]) == count
    return data[0]


def add_until_broken(my, count):
    while not (error := error_of(add_up, my, count)):
        pass
    return type(error).__name__, error.lost


def shrink(my, options=None):
    my.group = my.group.shrink(**options or {})
    return my.group.rank, add_up(my)


def test_sixteen_processes_compute_and_outlive_two_of_them():
    def exchange(my):
        rank, out = my.group.rank, array.array("i", [0] * 16)
        my.group.alltoall(array.array("i", range(16 * rank, 16 * rank + 16)), out=out)
        data = bytearray([rank]) * (3 << 20)
        my.group.broadcast(data, root=5)
        assert data.count(5) == len(data) and list(out) == list(range(rank, 256, 16))
        return [add_up(my, count) for count in (1, 3000, 1_000_003)]

    with processes(16) as members:
        assert call_all(members, exchange) == [[136] * 3] * 16
        members.pop(9).kill()
        assert call_all(members, add_until_broken, 1) == [("GroupBroken", (9,))] * 15
        members.pop(0).kill()
        assert call_all(members, shrink) == [(rank, 105) for rank in range(14)]


@pytest.mark.parametrize("count", [1, 2_000_000])
def test_survivors_that_exit_at_once_are_not_blamed(transport, count, tmp_path):
    def add_and_vanish(my, path):
        path.write_text(repr(add_until_broken(my, count)))
        os._exit(0)

    with processes(4, transports=[transport]) as members:
        for rank, member in enumerate(members):
            member.start(add_and_vanish, tmp_path / str(rank))
        time.sleep(0.1)
        members[1].kill()
        for rank in 0, 2, 3:
            assert members[rank].process.wait(60) == 0
            assert (tmp_path / str(rank)).read_text() == repr(("GroupBroken", (1,)))


def test_a_death_ends_calls_that_wait_for_someone_else_and_a_stopped_member_is_late():
    def receive(my):
        return error_of(my.group.recv_into, bytearray(1), 3).lost

    def meet(my, timeout=None):
        error = error_of(my.group.barrier, timeout=timeout)
        return error.lost, error.late

    with processes(5, peer_timeout=10) as members:
        members[0].start(receive)
        members[1].start(meet)
        members[4].kill()
        assert (members[0].result(), members[1].result()) == ((4,), ((4,), ()))
        call_all(members[:4], shrink)
        members[0].stop()
        call_all(members[2:4], lambda my: setattr(my, "started", my.group.ibarrier()))
        assert members[1].call(meet, 0.1) == ((), (0,))
        assert call_all(members[2:4], lambda my: error_of(my.started.wait).late) == [(0,), (0,)]
        assert call_all(members[1:4], shrink) == [(0, 6), (1, 6), (2, 6)]
        members[0].resume()
        assert isinstance(
            members[0].call(lambda my: error_of(my.group.shrink)), ferrule.GroupBroken
        )


@pytest.mark.parametrize("waits", [False, True])
def test_a_member_may_fork_and_exit_while_its_calls_are_under_way(transport, waits):
    def start_and_fork(my):
        data = array.array("f", [0]) * 2_000_000
        my.started = [my.group.iallreduce(data) for _ in range(500)]
        my.started.append(my.group.ibroadcast([1]))
        my.started[0].wait()
        if (child := os.fork()) == 0:
            refused = all("forked" in str(error_of(call.wait)) for call in my.started[-2:])
            refused &= "forked" in str(error_of(ferrule.wait, my.started[-2:-1]))
            my.started[-2].cancel()
            my.started.clear()
            sys.exit(0 if refused else 1)
        if waits:
            threading.Thread(target=error_of, args=[my.started[-2].wait], daemon=True).start()
        return os.waitpid(child, 0)[1]

    def add_some(my):
        for _ in range(3):
            my.group.allreduce(array.array("f", [0]) * 2_000_000)

    def add_the_rest(my):
        data = array.array("f", [0]) * 2_000_000
        while not (error := error_of(my.group.allreduce, data)):
            pass
        return type(error).__name__, error.lost

    with processes(2, transports=[transport]) as (leaver, other):
        other.start(add_some)
        assert leaver.call(start_and_fork) == 0
        other.result()
        other.start(add_the_rest)
        assert leaver.exit() == 0
        assert other.result() == ("GroupBroken", (0,))


def test_a_call_advances_while_python_keeps_the_gil_and_ctrl_c_breaks_the_group(tmp_path):
    def hog(my, path):
        """PyDLL keeps the GIL while `open` waits for the other end of the pipe."""
        data = array.array("f", [1]) * 3_000_000
        started = [my.group.iallreduce(data), my.group.ibarrier()]
        os.close(ctypes.PyDLL(None).open(os.fsencode(path), os.O_RDONLY))
        return started[0].done(), data[-1]

    def add_and_release(my, path):
        total = add_up(my, 3_000_000)
        my.group.barrier()
        os.close(os.open(path, os.O_WRONLY))
        return total

    def interrupted(my):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            my.group.barrier()
        except KeyboardInterrupt:
            return str(error_of(my.group.barrier))

    def use_in_child(my):
        if (child := os.fork()) == 0:
            refused = "forked" in str(error_of(my.group.barrier))
            my.group.close()
            sys.exit(0 if refused else 1)
        return os.waitpid(child, 0)[1]

    os.mkfifo(pipe := tmp_path / "pipe")
    with processes(2) as members:
        assert members[0].call(use_in_child) == 0
        members[0].start(hog, pipe)
        assert (members[1].call(add_and_release, pipe), members[0].result()) == (3, (True, 3))
        assert "rank 0 cancelled a call, or was interrupted" in members[0].call(interrupted)
        assert "rank 0 cancelled" in str(members[1].call(lambda my: error_of(my.group.barrier)))
        call_all(members, shrink)
        members[0].call(lambda my: setattr(my, "pending", my.group.ibarrier()))
        assert members[0].exit() == 0
        assert members[1].call(lambda my: error_of(my.group.recv_into, bytearray(1), 0)).lost == (
            0,
        )


class FileStore:
    def __init__(self, folder):
        self.path = folder / "value"

    def set(self, _key, value):
        self.path.with_suffix(".new").write_bytes(value)
        self.path.with_suffix(".new").rename(self.path)

    def get(self, _key):
        return self.path.read_bytes() if self.path.exists() else None


def test_members_on_two_hosts_mix_transports_and_only_the_majority_outlives_a_cut(tmp_path):
    def form_by_store(my, rank):
        my.group = ferrule.Group(store=FileStore(tmp_path), rank=rank, size=3, peer_timeout=1)

    def describe(my):
        return my.group.address.host, repr(my.group).split(" over ")[1], add_up(my, 500_000)

    with hosts.two_hosts() as (near, far), contextlib.ExitStack() as stack:
        enter = "nsenter", "--target", near.pid, "--user", "--net", "--preserve-credentials"
        members = [near, stack.enter_context(Puppet(*enter)), far]
        mixed = hosts.NEAR, "shm and tcp, open>", 6
        expected = [mixed, mixed, (hosts.FAR, "tcp, open>", 6)]
        for rank, host in enumerate(["0.0.0.0", "127.0.0.1", hosts.NEAR]):
            members[rank].start(form, f"{host}:7000", rank, 3, {})
        assert [member.result() for member in members] == [None] * 3
        assert call_all(members, describe) == expected
        for rank, member in enumerate(members):
            member.start(form_by_store, rank)
        assert [member.result() for member in members] == [None] * 3
        assert call_all(members, describe) == expected
        near.call(hosts.run, "ip link set cable down")
        assert call_all(members, add_until_broken, 1)[:2] == [("GroupBroken", (2,))] * 2
        assert call_all(members[:2], shrink) == [(0, 3), (1, 3)]
        assert "needs 2 of 3" in str(far.call(lambda my: error_of(my.group.shrink)))


def test_soak(tmp_path):
    soak.run(tmp_path, size=5, kills=6, seed=1)
