"""Fork, multiprocessing, and exit with connections open."""

import _thread
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import time

import pytest

import ferrule
from ferrule._runtime import forking
from ferrule._runtime.reactor import get_reactor
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background, connect_to, error_of, payload
from tests.faults.puppet import Puppet

pytestmark = pytest.mark.on_rdma


def in_child(function):
    """Returns its exit status. It leaves as a program does, through atexit and finalizers."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(function())


def test_child_cannot_use_or_harm_what_it_inherits(front_name, transport, peer):
    def fork_and_meddle(my):
        def meddle():
            refused = [
                error_of(my.connection.send, b"from the child"),
                error_of(my.connection.recv, timeout=0),
                error_of(my.listener.accept, timeout=0),
                error_of(pending.wait, timeout=0),
            ]
            for call in my.connection.close, my.connection.abort, my.listener.close:
                call()
            kit.round_trip(*kit.pair(ferrule, transport), MiB)
            return 0 if all("forked" in str(error) for error in refused) else 1

        kit.start_bystander(my, front_name, transport)
        pending = my.connection.irecv()
        statuses = [in_child(meddle) for _ in range(3)]
        my.connection.send(b"from the parent")
        answer = pending.wait(timeout=PATIENCE)
        kit.finish_bystander(my)
        return statuses, answer

    with connect_to(peer, kit.front_named(front_name), transport) as connection:
        peer.start(fork_and_meddle)
        assert connection.recv(timeout=PATIENCE) == b"from the parent"
        connection.send(b"answer")
        assert peer.result() == ([0, 0, 0], b"answer")


@pytest.mark.parametrize("opened", ["before connecting", "after connecting"])
def test_child_that_closes_every_descriptor_keeps_its_own_files(
    front_name, transport, opened, peer
):
    """Its files take the numbers of all that it inherited."""

    def open_files():
        return [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]

    def fork_and_start_afresh(my):
        def start_afresh():
            os.closerange(3, 1000)
            kit.front_named.cache_clear()
            files = open_files() if opened == "before connecting" else []
            client, server = kit.pair(kit.front_named(front_name), transport)
            files += open_files()
            for inherited in my.listener, my.connection:
                inherited.close()
            vars(my).clear()
            gc.collect()
            kit.round_trip(client, server, MiB)
            client.close()
            return not all(os.path.samestat(os.fstat(fd), os.stat(os.devnull)) for fd in files)

        my.pair = kit.pair(kit.front_named(front_name), transport)
        kit.round_trip(*my.pair, MiB)
        my.node, my.receive = ferrule.Node(kit.LOOPBACK), my.connection.irecv()
        error_of(my.receive.wait, timeout=0.01)
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        failed = True
        try:
            failed = start_afresh()
        finally:
            os._exit(failed)

    with connect_to(peer, ferrule, transport):
        assert peer.call(fork_and_start_afresh) == 0


def test_fork_comes_between_two_steps_of_a_service_thread_that_never_rests(peer):
    def forks_within_a_step(my):
        def step():
            my.within = True
            time.sleep(0.2)
            my.within = False
            if not my.done:
                get_reactor().call_soon(step)

        my.within = my.done = False
        get_reactor().call_soon(step)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        os.nice(19)  # so that this thread is slow to take a lock that it is woken for
        statuses = []
        for _ in range(3):
            kit.eventually(lambda: my.within)
            if not (pid := os.fork()):
                os._exit(my.within)
            statuses.append(os.waitpid(pid, 0)[1])
        my.done = True
        return statuses

    assert peer.call(forks_within_a_step) == [0, 0, 0]


def test_ctrl_c_during_a_fork_leaves_the_service_thread_running(peer):
    def run(my):
        def step():
            my.within = True
            time.sleep(0.1)
            _thread.interrupt_main()

        my.within = False
        get_reactor().call_soon(step)
        with contextlib.suppress(KeyboardInterrupt):
            kit.eventually(lambda: my.within)
            if not os.fork():
                os._exit(0)
            time.sleep(0.3)
        kit.round_trip(*kit.pair(ferrule, "tcp"))

    peer.call(run)


def test_forks_that_wait_for_a_stuck_service_thread_give_up_together(peer):
    def run(my):
        def claim():
            got_turn = forking.gate.before_fork()
            forking.gate.after_fork()
            return got_turn

        def slowest():
            start = time.monotonic()
            with forking.gate.turn:
                forks = [background(claim) for _ in range(4)]
                assert not any(fork.result(PATIENCE) for fork in forks)
            return time.monotonic() - start

        kit.quickest(slowest, 3, tries=3)

    peer.call(run)


def test_forking_in_the_middle_of_traffic_harms_none_of_it(transport, peer):
    def fork_often(my):
        background(kit.echo, my.connection)
        for _ in range(30):
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)

    with connect_to(peer, ferrule, transport) as connection:
        forking, number = background(peer.call, fork_often), 0
        while not forking.done() or number < len(kit.SIZES):
            connection.send(payload(number, kit.SIZES[number % len(kit.SIZES)]))
            assert kit.number_of(connection.recv(timeout=PATIENCE)) == number
            number += 1
        forking.result()


@pytest.mark.parametrize("forks", ["once connected", "while the request waits"])
def test_child_does_not_hide_the_death_of_its_parent(transport, forks, peer):
    def serve(my):
        request = my.listener.next_request(timeout=PATIENCE)
        early = forks != "once connected" and kit.fork_sleeping_child()
        my.connection = request.accept()
        return early or kit.fork_sleeping_child()

    address = peer.call(kit.listen_in, transport)
    peer.start(serve)
    connection = ferrule.connect(address, transports=[transport])
    child = peer.result()
    try:
        peer.kill()
        with pytest.raises(ferrule.PeerLost):
            connection.recv(timeout=10)
        peer.process.wait()
        ferrule.listen(address).close()
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_worker_that_just_returns_delivers_and_closes(transport, method, peer):
    def run_worker(my, address):
        kit.start_bystander(my, "blocking", transport)
        context = multiprocessing.get_context(method)
        worker = context.Process(target=kit.send_and_forget, args=(address,))
        worker.start()
        worker.join(PATIENCE)
        kit.finish_bystander(my)
        return worker.exitcode

    with ferrule.listen(f"{transport}://{kit.LOOPBACK}") as listener:
        peer.start(run_worker, listener.address)
        connection = listener.accept(timeout=PATIENCE)
    for number in range(50):
        assert kit.number_of(connection.recv(timeout=PATIENCE)) == number
    assert type(error_of(connection.recv, timeout=PATIENCE)) is ferrule.Closed
    assert peer.result() == 0


def leave_things_open(my, front_name, address, status):
    front = kit.front_named(front_name)
    my.listener = front.listen(kit.LOOPBACK)
    my.connection = front.connect(address)
    background(my.listener.accept)
    background(my.connection.recv)
    my.connection.send(b"small")
    my.connection.isend(payload(1, MiB))
    sys.exit(status)


def test_exit_delivers_tells_of_its_failure_and_keeps_its_status(front_name, transport, capfd):
    with ferrule.listen(f"{transport}://{kit.LOOPBACK}") as listener, Puppet() as peer:
        peer.start(leave_things_open, front_name, listener.address, 7)
        connection = listener.accept(timeout=PATIENCE)
        assert peer.process.wait(PATIENCE) == 7
    assert connection.recv(timeout=PATIENCE) == b"small"
    assert connection.recv(timeout=PATIENCE) == payload(1, MiB)
    error = error_of(connection.recv, timeout=PATIENCE)
    assert (type(error), error.reason) == (ferrule.PeerLost, "SystemExit")
    assert capfd.readouterr().err == ""


def test_exit_is_prompt_when_the_peer_takes_nothing(transport, peer):
    def leave(my, address):
        class Owner:
            def __del__(self):
                self.connection.close()

        sys.owner = Owner()
        sys.owner.connection = ferrule.connect(address)
        sys.owner.connection.isend(bytes(MiB))

    with ferrule.listen(f"{transport}://{kit.LOOPBACK}", max_buffered=0) as listener:
        peer.start(leave, listener.address)
        connection = listener.accept(timeout=PATIENCE)
        peer.result()
        started = time.monotonic()
        assert peer.exit() == 0
        assert time.monotonic() - started < 8  # it waits 4 s; a close would wait 10
    assert type(error_of(connection.recv, tag=1, timeout=PATIENCE)) is ferrule.PeerLost
