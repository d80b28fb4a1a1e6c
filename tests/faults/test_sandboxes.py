"""A kernel that answers wrongly, refuses calls or kills for them costs speed at most."""

import ctypes
import errno
import os
import platform
import socket
import struct

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, MiB, background, payload

NUMBERS = {  # on x86_64, and on aarch64
    "seccomp": (317, 277),
    "memfd_create": (319, 279),
    "sched_setattr": (314, 274),
    "sched_setscheduler": (144, 119),
    "sched_setaffinity": (203, 122),
    "setpriority": (141, 140),
    "splice": (275, 76),
    "vmsplice": (278, 75),
}
ALLOW, KILL, REFUSE = 0x7FFF0000, 0x80000000, 0x00050000 | errno.EPERM


def filter_calls(my, action, *names):
    def number(name):
        return NUMBERS[name][["x86_64", "aarch64"].index(platform.machine())]

    program = [(0x20, 0, 0, 0)]  # load the call's number
    for name in names:
        program += [(0x15, 0, 1, number(name)), (0x06, 0, 0, action)]
    program.append((0x06, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc, no_new_privileges = ctypes.CDLL(None), 38
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(number("seccomp"), 1, 1, described) == 0


def test_service_survives_a_filter_that_kills_for_tuning(front_name, transport, peer):
    def run(my):
        client, server = kit.pair(kit.front_named(front_name), transport)
        sizes = [64] * 500 + [*kit.SIZES] * 2 + [20 * MiB]
        background(lambda: [client.send(bytes(size)) for size in sizes])
        return [len(server.recv(timeout=PATIENCE)) for _ in sizes] == sizes

    peer.call(filter_calls, KILL, *list(NUMBERS)[2:])
    assert peer.call(run)


def test_congestion_control_is_the_hosts_own():
    client, server = kit.pair(ferrule, "tcp")
    with client, server, socket.socket() as plain, kit.tcp_socket_of(client) as ours:
        kit.round_trip(client, server, 20 * MiB)
        option = socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16
        assert ours.getsockopt(*option) == plain.getsockopt(*option)


def test_refused_memfd_create_is_named(front, peer):
    def listen(my):
        my.listener = ferrule.listen(kit.LOOPBACK)
        return my.listener.address

    peer.call(filter_calls, REFUSE, "memfd_create")
    address = peer.call(listen)
    peer.start(kit.accept_in)
    with front.connect(address) as connection:
        peer.result()
        assert connection.transport == "tcp"
        for stats in connection.stats(), peer.call(lambda my: my.connection.stats()):
            assert "memfd_create" in stats["passed_over"]["shm"]
    with pytest.raises(ferrule.TransportUnavailable, match=r"memfd_create.*not permitted"):
        front.connect(address, transports=["shm"])


@pytest.mark.parametrize("named", ["itself", "a twin", "nobody"])
def test_wrong_pid_from_the_kernel_harms_no_data(named, peer):
    """The processes are forked, so that each has the same addresses with other contents."""

    def run(my):
        def getsockopt(sock, *option):
            value = real(sock, *option)
            if option[:2] != (socket.SOL_SOCKET, socket.SO_PEERCRED):
                return value
            pid = {"itself": os.getpid(), "a twin": twin, "nobody": (1 << 22) + 1}[named]
            return struct.pack("i", pid) + value[4:]

        def exchange(connection, ours):
            memory[:] = payload(ours, size)
            regions = connection.expose(memory), connection.expose(landing, writable=True)
            connection.send_parts(region.key for region in regions)
            keys = connection.recv()
            send = connection.isend(memory)
            connection.get(keys[:16], fetched := bytearray(size))
            connection.put(keys[16:], memory)
            connection.send(b"put")
            got = [connection.recv(), fetched, connection.recv() and landing]
            send.wait()
            connection.close()
            return [kit.number_of(each) for each in got], connection.stats()["slow_path"]

        size = 2 * MiB
        memory, landing, (waits, holds) = bytearray(size), bytearray(size), os.pipe()
        if not (twin := os.fork()):
            os.close(holds)
            os._exit(len(os.read(waits, 1)))
        real, socket.socket.getsockopt = socket.socket.getsockopt, getsockopt
        listener = ferrule.listen(f"shm://{kit.LOOPBACK}")
        address = listener.address
        if not (child := os.fork()):
            right = False
            try:
                right = exchange(ferrule.connect(address), 2)[0] == [1] * 3
            finally:
                os._exit(not right)
        return *exchange(listener.accept(timeout=PATIENCE), 1), os.waitpid(child, 0)[1]

    numbers, slow_path, status = peer.call(run)
    assert (numbers, status) == ([2] * 3, 0)
    assert "is not the peer" in slow_path
