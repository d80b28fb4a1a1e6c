"""Members that differ, come late, give up or leave, and the groups that follow."""

import asyncio
import random
import time

import numpy as np
import pytest

import ferrule
from ferrule._connect.groups import linking, mesh
from ferrule._progress.sends import start_reserved_send
from ferrule._protocol import group_messages
from ferrule._protocol.schedules import Flow, Kind
from tests.faults.kit import background, error_of, eventually
from tests.groups.members import PATIENCE, each, errors, threads


def ones(count, dtype="f4"):
    return np.ones(count, dtype)


def add_up(group, number):
    group.allreduce(total := np.array(number))
    return int(total)


DIFFERENCES = {
    "call": ("barrier()", lambda g, x: g.allreduce(x), lambda g, x: g.barrier()),
    "dtype": ("x int32", lambda g, x: g.allreduce(x), lambda g, x: g.allreduce(x.view("i4"))),
    "fewer": ("(2 x float32", lambda g, x: g.allreduce(x), lambda g, x: g.allreduce(x[:2])),
    "op": ("op='max'", lambda g, x: g.allreduce(x), lambda g, x: g.allreduce(x, op="max")),
    "roots": ("root=2", lambda g, x: g.broadcast(x), lambda g, x: g.broadcast(x, root=2)),
    "no root": ("root=1", lambda g, x: g.broadcast(x, root=2), lambda g, x: g.broadcast(x, root=1)),
    "tree": ("a tree", lambda g, x: g.broadcast(x), lambda g, x: g.broadcast([x])),
    "leaf": ("shape", lambda g, x: g.broadcast([x]), lambda g, x: g.broadcast([x[1:]])),
    "split": ("split()", lambda g, x: g.barrier(), lambda g, x: g.split(0)),
}


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_every_member_learns_of_a_mismatch_and_gets_no_data(name, count):
    text, usual, odd = DIFFERENCES[name]
    data = [ones(count) + rank for rank in range(3)]
    with threads(3) as groups:
        for error in errors(groups, lambda g: (odd if g.rank == 2 else usual)(g, data[g.rank])):
            assert type(error) is ferrule.Mismatch and text in str(error) and "rank 2" in str(error)
        assert all((own == rank + 1).all() for rank, own in enumerate(data))
        for error in errors(groups, lambda group: group.barrier()):
            assert type(error) is ferrule.GroupBroken and text in str(error) and not error.lost


@pytest.mark.parametrize("odd", [1, 3])
def test_a_row_of_another_size_is_a_mismatch_even_for_those_who_do_not_get_it(odd):
    with threads(3) as groups:
        for error in errors(
            groups, lambda g: g.gather(ones(odd if g.rank == 2 else 2), out=ones(6))
        ):
            assert type(error) is ferrule.Mismatch
            assert f"rank 2 sent {4 * odd} bytes to rank 0, which expected 8" in str(error)


def test_rows_that_add_up_alike_but_are_cut_otherwise_are_a_mismatch():
    rows = [[ones(1), ones(2)], [ones(2), ones(1)]]
    with threads(2) as groups:
        for error in errors(groups, lambda g: g.allgather(ones(1), out=rows[g.rank])):
            assert type(error) is ferrule.Mismatch and "unequal rows" in str(error)


def test_a_timeout_names_the_late_and_all_may_go_on_together(front):
    with threads(4, front) as groups:
        waiting = groups[2].ibarrier()
        found = [error_of(groups[0].barrier, timeout=0.05), error_of(waiting.wait)]
        found += errors([groups[1], groups[3]], lambda group: group.barrier())
        for error in found:
            assert type(error) is ferrule.GroupBroken and (error.late, error.lost) == ((1, 3), ())
            assert "timed out after 0.05 s in call 1, barrier()" in str(error)
        assert each(groups, lambda group: add_up(group.shrink(), group.rank)) == [6] * 4


def test_a_started_call_times_out_by_itself_even_behind_a_patient_one():
    with threads(2) as (group, _):
        started = [group.ibarrier(), group.ibarrier(timeout=0.05)]
        ferrule.wait(started[1:], timeout=PATIENCE / 2)
        assert [error_of(operation.wait).late for operation in started] == [(1,), (1,)]


def test_cancelling_gives_the_buffer_back_and_breaks_the_group():
    with threads(2) as groups:
        data = bytearray(1 << 20)
        first, second = groups[0].iallreduce(data), groups[0].ibarrier()
        assert first.cancel() and first.done() and not first.cancel()
        data.clear()
        for error in error_of(second.wait), error_of(groups[1].allreduce, bytearray(1 << 20)):
            assert type(error) is ferrule.GroupBroken and "rank 0 cancelled" in str(error)


def test_a_call_that_is_stopped_midway_never_touches_its_buffers_again(transport):
    rng = random.Random(0)
    for stop in ["cancel", "abort", "close"] * 2:
        with threads(3, transports=[transport]) as groups:
            data = [ones(1_000_000) for _ in groups]
            # The last two cannot succeed, since rank 2 never makes them.
            started = [
                [group.iallreduce(data[group.rank]) for _ in range(4 if group.rank == 2 else 6)]
                for group in groups
            ]
            waiter = background(error_of, started[0][-1].wait)
            time.sleep(rng.uniform(0, 0.02))
            if stop == "cancel":
                assert started[0][-2].cancel()
            else:
                error_of(
                    groups[0].abort if stop == "abort" else lambda g=groups[0]: g.close(timeout=0)
                )
            assert isinstance(waiter.result(PATIENCE), ferrule.Error)
            for own, calls in zip(data, started, strict=True):
                assert error_of(calls[-1].wait) or calls is started[2]
                own[:] = -1
            time.sleep(0.01)
            assert all((own == -1).all() for own in data)


def test_a_cancelled_task_breaks_the_group():
    async def impatient(group):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(group.barrier(), 0.02)
        await group.barrier()

    with threads(2, "asyncio") as (group, _), pytest.raises(ferrule.GroupBroken, match="cancelled"):
        group.loop.run_until_complete(impatient(group.target))


def test_abort_ends_every_call_and_names_that_member(front):
    with threads(3, front) as groups:
        started = [
            groups[0].ibarrier(),
            groups[0].irecv_into(bytearray(1), 1),
            groups[1].irecv_into(bytearray(1), ferrule.ANY),
            groups[2].irecv_into(bytearray(1), 0),
        ]
        groups[2].abort("out of \x1b memory")
        for error in [*(error_of(call.wait) for call in started), error_of(groups[0].send, b"", 1)]:
            assert type(error) is ferrule.GroupBroken and error.lost == (2,)
            assert "rank 2 aborted: out of \\x1b memory" in str(error)


def test_leaving_with_by_an_exception_names_the_member():
    with threads(2) as groups:
        waiting = groups[0].ibarrier()
        with pytest.raises(KeyError), groups[1]:
            raise KeyError
        error = error_of(waiting.wait)
        assert error.lost == (1,) and "rank 1 gave up: KeyError" in str(error)


def test_a_member_that_has_closed_breaks_only_the_calls_that_need_it(transport):
    with threads(3, transports=[transport]) as groups:
        data = [ones(500_000) for _ in groups]
        started = [group.iallreduce(data[group.rank]) for group in groups]
        groups[2].send(b"bye", 0)
        groups[2].close()
        assert [operation.wait() for operation in started] == [None] * 3 and data[2].min() == 3
        groups[1].send(b"still", 0)
        assert [groups[0].recv_into(bytearray(9), rank) for rank in (1, 2)] == [5, 3]
        assert error_of(groups[0].recv_into, bytearray(9), 2).lost == (2,)
        assert error_of(groups[1].barrier).lost == (2,)


def test_a_receive_from_any_rank_fails_once_all_have_left():
    with threads(2) as groups:
        started = groups[0].irecv_into(bytearray(1), ferrule.ANY)
        groups[1].close()
        assert error_of(started.wait).lost == (1,)


def test_a_message_over_the_limit_is_named():
    with threads(2, max_message_size=5000) as groups:
        for error in errors(groups, lambda group: group.allreduce(ones(5000))):
            assert type(error) is ferrule.GroupBroken and "max_message_size" in str(error)


@pytest.mark.parametrize("data", [b"\xff", b'[10,1,"x",[9],[],0]', b'[13,"zz"]', b"[4]"])
def test_a_member_that_talks_nonsense_is_lost(data):
    with threads(2) as groups:
        start_reserved_send(groups[1]._mesh.channels[0], data, group_messages.CONTROL)
        assert error_of(groups[0].barrier).lost == (1,)


def test_any_header_can_be_described():
    rng = random.Random(0)
    for code in range(256):
        header = bytearray(rng.randbytes(group_messages.HEADER.size))
        header[28], header[30:32] = code, bytes([code % 5 * (code > 20), 0])
        assert group_messages.describe_call(header).isprintable()


def test_split_keeps_the_order_and_the_parts_are_independent(front):
    def member(group):
        part = group.split([7, -1, 7, None, 7][group.rank])
        found = part and (part.rank, part.size, add_up(part, group.rank))
        assert add_up(group, 1) == 5
        group.close()
        assert not part or add_up(part, 1) == part.size
        return found

    with threads(5, front) as groups:
        assert each(groups, member) == [(0, 3, 6), (0, 1, 1), (1, 3, 6), None, (2, 3, 6)]


def test_shrink_leaves_out_whoever_one_member_excludes(front):
    def member(group):
        new = group.shrink(exclude=[1] if group.rank == 3 else [])
        assert new.address == group.address
        assert "given way" in str(error_of(group.barrier))
        return new.rank, add_up(new, group.rank)

    with threads(4, front) as groups:
        excluded = background(error_of, groups[1].shrink)
        assert each([groups[0], *groups[2:]], member) == [(0, 5), (1, 5), (2, 5)]
        assert type(excluded.result(PATIENCE)) is ferrule.GroupBroken


def test_half_of_a_group_goes_on_only_with_a_lower_min_size():
    with threads(4) as groups:
        groups[0].abort(), groups[1].abort()
        for error in errors(groups[2:], lambda group: group.shrink()):
            assert error.lost == (0, 1) and "needs 3 of 4" in str(error)
        with pytest.raises(ValueError, match="min_size"):
            groups[2].shrink(min_size=5)
        assert each(groups[2:], lambda g: add_up(g.shrink(min_size=2), g.rank)) == [5, 5]


def test_the_last_member_may_go_on_alone():
    with threads(2) as (first, second):
        first.abort()
        with second.shrink(min_size=1) as alone:
            assert (alone.rank, alone.size, add_up(alone, 5)) == (0, 1, 5)


def test_shrink_goes_on_without_a_member_that_never_calls_it():
    with threads(3) as groups:
        assert each(groups[:2], lambda group: group.shrink(timeout=4).size) == [2, 2]
        assert "went on without" in str(error_of(groups[2].shrink))


def test_newcomers_that_dial_any_member_become_the_last_ranks(front):
    def join(address):
        if front == "blocking":
            with ferrule.Group.join(address) as group:
                return group.rank, add_up(group, 100)
        return asyncio.run(join_in_loop(address))

    async def join_in_loop(address):
        async with ferrule.aio.Group.join(address) as group:
            await group.allreduce(total := np.array(100))
            return group.rank, int(total)

    def waiting(group):
        return len(group._mesh.door.newcomers())

    with threads(2, front) as groups:
        assert each(groups, lambda group: group.admit() is group) == [True, True]
        with pytest.raises(TimeoutError):
            ferrule.Group.join(groups[0].address, timeout=0.2)
        eventually(lambda: not waiting(groups[0]))
        newcomers = [background(join, group.address) for group in groups]
        eventually(lambda: all(map(waiting, groups)))
        assert each(groups, lambda group: add_up(group.admit(), 1)) == [202, 202]
        assert [one.result(PATIENCE) for one in newcomers] == [(2, 202), (3, 202)]


def test_a_newcomer_hears_of_a_death_that_was_not_the_first_break(monkeypatch):
    """It cannot see for itself the end of a member that has yet to dial it."""
    stuck, dial = [], linking._dial

    async def dial_or_stall(mesh, rank):
        if (mesh.rank, rank) != (0, 3):
            return await dial(mesh, rank)
        stuck.append(mesh)

    with threads(3, handshake_timeout=PATIENCE) as groups:
        monkeypatch.setattr(linking, "_dial", dial_or_stall)
        newcomer = background(ferrule.Group.join, groups[1].address, handshake_timeout=PATIENCE)
        eventually(groups[1]._mesh.door.newcomers)
        background(groups[0].admit)
        others = each(groups[1:], lambda group: group.admit())
        others[0].ibarrier().cancel()
        assert "cancelled" in str(error_of(others[1].barrier))
        stuck[0].reactor.call_soon(stuck[0].shut_down, "its end")
        others.append(newcomer.result(PATIENCE))
        monkeypatch.undo()
        assert each(others, lambda group: add_up(group.shrink(), group.rank)) == [6] * 3


def test_a_newcomer_learns_that_the_group_has_ended():
    with ferrule.Group(rank=0, size=1) as group:
        newcomer = background(error_of, ferrule.Group.join, group.address)
        eventually(group._mesh.door.newcomers)
    assert "ended before it admitted" in str(newcomer.result(PATIENCE))


def test_a_message_that_follows_a_withdrawn_one_is_not_taken_for_a_mismatch():
    """A short message can be out already when the long one before it is withdrawn."""
    with threads(2) as groups:
        waiting = groups[0].ibroadcast(ones(100_000), root=1)
        channel = groups[1]._mesh.channels[0]
        header = group_messages.HEADER.pack(1, 100_000, 0, 1, Kind.BROADCAST, 0, 0, b"float32")
        start_reserved_send(channel, header, Flow.ROLL_CALL)
        start_reserved_send(channel, b"last", Flow.PARTS)
        eventually(lambda: groups[0]._mesh._has_fault)
        groups[1].abort("its reason")
        error = error_of(waiting.wait)
        assert type(error) is ferrule.GroupBroken and error.lost == (1,)


def test_long_rows_of_another_size_are_a_mismatch():
    sizes = (5 << 20) + 1, 9 << 20
    with threads(2) as groups:
        for error in errors(
            groups, lambda g: g.gather(bytes(sizes[g.rank]), out=bytearray(2 * sizes[0]))
        ):
            assert type(error) is ferrule.Mismatch
            assert f"at least {8 << 20} bytes to rank 0, which expected {sizes[0]}" in str(error)


def test_cancelling_never_waits_for_a_peer_while_others_cancel_calls_that_are_just_ending():
    for _ in range(20):
        with threads(2) as (group, peer):
            ending, stuck = group.iallreduce(ones(100_000)), group.ibarrier()
            peer.iallreduce(ones(100_000))
            assert each([ending, stuck], lambda call: call.cancel() or error_of(call.wait))[1]


def test_a_tree_may_not_make_a_member_allocate_more_than_a_message():
    def member(group):
        tree = [ones(1), *(bytes([n]) * (1 << 20 if group.rank == 0 else 1) for n in range(20))]
        group.broadcast(tree)

    with threads(2, max_message_size=17 << 20) as groups:
        for error in errors(groups, member):
            assert type(error) is ferrule.Mismatch and "over max_message_size" in str(error)


def test_answers_do_not_pile_up_for_a_member_that_asks_and_never_reads(monkeypatch):
    told, tell = [], mesh.tell
    monkeypatch.setattr(mesh, "tell", lambda *what: told.append(tell(*what)) or told[-1])
    with threads(2, max_buffered=1 << 16) as groups:
        deaf = groups[1]._mesh
        deaf.ended[0] = "is ignored"
        for message in [group_messages.Ask()] * 3000 + [group_messages.Answer(7)]:
            tell(deaf.channels[0], message)
        eventually(lambda: groups[0]._mesh.answers)
        assert sum(not answer.finished for answer in told) == 1
