"""Polls outlast `spin` where two busy sides would take turns to sleep, and hardly anywhere else."""

import ctypes
import signal
import subprocess
import time

import pytest

import ferrule
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.puppet import Puppet

SPIN, TRIPS = 0.005, 100
SLOW_PPOLL = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

int sleeps;

int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *limit, const sigset_t *mask) {
    typeof(ppoll) *real = dlsym(RTLD_NEXT, "ppoll");
    int ready = poll(fds, count, 0);
    if (ready)
        return ready;
    ready = real(fds, count, limit, mask);
    usleep(15000);
    sleeps++;
    return ready;
}
"""


@pytest.fixture(scope="module")
def slow_host(tmp_path_factory):
    library = tmp_path_factory.mktemp("slow") / "slow.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=SLOW_PPOLL, text=True, check=True)
    return "env", f"LD_PRELOAD={library}"


def by_recv(connection):
    return connection.recv()


def by_wait(connection):
    [operation] = ferrule.wait([connection.irecv()])
    return operation.wait()


@pytest.mark.unsanitized
@pytest.mark.parametrize("receive", [by_recv, by_wait])
def test_both_poll_again_after_one_has_dozed_off(transport, slow_host, receive):
    def echo(my):
        kit.accept_in(my)
        while True:
            my.connection.send(receive(my.connection))

    def connect(my, address):
        my.connection = ferrule.connect(address, transports=[transport], spin=SPIN)

    def sleeps_in_round_trips(my):
        sleeps = ctypes.c_int.in_dll(ctypes.CDLL(None), "sleeps")
        time.sleep(10 * SPIN)
        before = sleeps.value
        for _ in range(TRIPS):
            my.connection.send(b"x")
            assert receive(my.connection) == b"x"
        return sleeps.value - before

    with Puppet(*slow_host) as server, Puppet(*slow_host) as client:
        address = server.call(kit.listen_in, transport, {"spin": SPIN})
        server.start(echo)
        client.call(connect, address)
        counts = sorted(client.call(sleeps_in_round_trips) for _ in range(5))
    assert counts[-1] > 0, "the wake-ups were not slowed"
    assert counts[2] < TRIPS / 5


def share_of_a_core(call):
    used, start = time.thread_time(), time.monotonic()
    call()
    return (time.thread_time() - used) / (time.monotonic() - start)


def test_message_that_trickles_in_is_waited_for_asleep():
    def trickle():
        client.write(raw.frame(raw.ANNOUNCE, 1, 0, 40 * 1000, 1))
        for _ in range(40):
            client.write(raw.frame(raw.DATA, 1, body=bytes(1000)))
            time.sleep(0.025)
        client.write(raw.frame(raw.END, 1, body=b"\1"))

    with (
        ferrule.listen("tcp://127.0.0.1:0", spin=0.001) as listener,
        raw.RawClient(listener.address, "tcp") as client,
        listener.accept(timeout=kit.PATIENCE) as connection,
    ):
        kit.background(trickle)
        assert share_of_a_core(lambda: connection.recv(timeout=kit.PATIENCE)) < 0.45
        connection.abort()


def test_quiet_connection_in_a_wait_keeps_no_long_poll(transport, peer):
    def send_after(my, gaps):
        for gap in gaps:
            time.sleep(gap)
            my.connection.send(b"x")

    def receive_all():
        peer.start(send_after, gaps)
        for _ in gaps:
            ferrule.wait([busy.irecv(), never])
        peer.result()

    gaps = [0.02, 0.045] + [0.0005] * 5 + [0.01] * 40
    quiet, its_peer = kit.pair(ferrule, transport, spin=0.002)
    with quiet, its_peer, kit.connect_to(peer, ferrule, transport, spin=0.002) as busy:
        never = quiet.irecv()
        kit.quickest(lambda: share_of_a_core(receive_all), 0.5, tries=3)


@pytest.mark.parametrize("receive", [by_recv, by_wait])
def test_ctrl_c_ends_a_long_poll(transport, peer, receive):
    def run(my):
        ferrule._base.options.MAX_SPIN = 10 * kit.PATIENCE  # so that only Ctrl-C can end it
        client, _server = kit.pair(ferrule, transport, spin=10 * kit.PATIENCE)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            receive(client)
        except KeyboardInterrupt:
            return "interrupted"

    assert peer.call(run) == "interrupted"
