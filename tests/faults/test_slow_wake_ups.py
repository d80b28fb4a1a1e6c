"""On a host where waking takes longer than `spin`, two busy sides do not take turns to sleep."""

import ctypes
import subprocess
import time

import pytest

import ferrule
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
