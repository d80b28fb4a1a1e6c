"""How ranks find each other, and where they listen."""

import ctypes
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import ferrule
from tests.dask import namespace
from tests.pytorch.ranks import (
    die,
    join,
    listening,
    on_ranks,
    run_ranks,
    signal_to,
    sockets,
    total_of,
    wait_for,
)


def bytes_over_tcp():
    dist.all_reduce(torch.ones(1 << 18))
    return sum(sent for _, sent in sockets("established"))


@on_ranks(2, init=False)
def test_on_one_host_it_listens_on_loopback_alone(rank, folder):
    if rank == 0:
        joining = threading.Thread(target=join, args=(0, 2, f"file://{folder}/store"))
        joining.start()
        while not (first := listening()):
            pass
        assert first == {"127.0.0.1"}
        signal_to(folder, "seen")
        joining.join()
    else:

        class Late(ferrule.Group):
            def __init__(self, **options):
                wait_for(folder, "seen")
                super().__init__(**options)

        ferrule.Group = Late
        join(1, 2, f"file://{folder}/store")
    assert listening() == {"127.0.0.1"}
    assert bytes_over_tcp() < 1 << 16


@pytest.mark.parametrize("way", ["by address", "by a name for loopback", "by option"])
def test_on_two_hosts_it_listens_where_the_others_reach_it(way, tmp_path):
    def body(rank):
        here = namespace.FAR if rank == 2 else namespace.NEAR
        if rank == 2:
            with open(far[1].removeprefix("--net=")) as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        if way == "by option":
            join(rank, 3, f"file://{tmp_path}/store", pg_options={"host": here})
        else:
            master = "localhost" if way != "by address" and rank != 2 else namespace.NEAR
            join(rank, 3, f"tcp://{master}:29501")
        assert total_of(rank) == 3
        assert dist.group.WORLD.group.address.host == here
        assert listening() - ({"*", "[::]", "0.0.0.0"} if rank == 0 else set()) == {here}  # a store
        across, within = dist.new_group([1, 2]), dist.new_group([0, 1])
        assert rank == 0 or (total_of(rank, across), across.group.address.host) == (3, here)
        if rank != 2:
            assert within.group.address.host == (here if way == "by option" else "127.0.0.1")
        dist.barrier()
        dist.destroy_process_group()

    with namespace.second_host() as far:
        run_ranks(body, 3)


@on_ranks(2, init=False)
def test_the_environment_chooses_the_transport(rank, folder):
    os.environ["FERRULE_TRANSPORTS"] = "tcp"
    join(rank, 2, f"file://{folder}/store")
    assert bytes_over_tcp() > 1 << 19
    dist.barrier()


@on_ranks(2, init=False)
def test_subgroups_take_the_options_of_the_default_group(rank, folder):
    join(rank, 2, f"file://{folder}/store", pg_options={"transports": ["tcp"]})
    dist.all_reduce(torch.ones(1 << 20), group=dist.new_group())
    assert bytes_over_tcp() > 1 << 22
    dist.barrier()


@on_ranks(2, killed=[0], init=False)
def test_the_secret_in_the_environment_must_match(rank, folder):
    os.environ["FERRULE_SECRET"] = "the same long secret"
    join(rank, 2, f"file://{folder}/first")
    assert total_of(1) == 2
    dist.destroy_process_group()
    os.environ["FERRULE_SECRET"] = f"another long secret {rank}"
    if rank == 0:  # which goes on waiting for a rank 1 that knows the secret
        threading.Thread(target=lambda: (wait_for(folder, "refused"), die())).start()
    with pytest.raises(RuntimeError, match="secret"):
        join(rank, 2, f"file://{folder}/second")
    signal_to(folder, "refused")


@on_ranks(2, init=False)
def test_a_rank_that_never_comes_is_named(rank, folder):
    store = dist.TCPStore("127.0.0.1", 29502, is_master=rank == 0, wait_for_workers=False)
    if rank == 1:
        wait_for(folder, "done0")
    with pytest.raises(RuntimeError, match=rf"ranks \[{'2' if rank else '1, 2'}\] did not come"):
        join(rank, 3, None, seconds=0.2, store=store)
    signal_to(folder, f"done{rank}")
    wait_for(folder, "done1")


@on_ranks(init=False)
def test_a_store_can_serve_one_default_group_after_another(rank, folder):
    store = dist.FileStore(f"{folder}/store", -1)
    for _ in range(4):
        join(rank, 3, None, store=store)
        assert total_of(rank) == 3
        dist.destroy_process_group()


@on_ranks(2, init=False)
def test_nobody_waits_for_a_rank_0_that_could_not_start(rank, folder):
    with pytest.raises((RuntimeError, ValueError), match="rank 0" if rank else "pigeon"):
        join(rank, 2, f"file://{folder}/store", pg_options={"transports": ["pigeon"]})
    signal_to(folder, f"done{rank}")
    wait_for(folder, "done1")


@on_ranks(2, init=False)
def test_the_store_is_free_after_a_slow_meeting(rank):
    """The group looks at its store from time to time while it waits."""

    class Slow(ferrule.Group):
        def __init__(self, **options):
            time.sleep(0.6 * rank)
            super().__init__(**options)

    ferrule.Group, group = Slow, ferrule.Group
    join(rank, 2, "tcp://127.0.0.1:29503")
    ferrule.Group = group
    assert total_of(1, dist.new_group()) == 2
