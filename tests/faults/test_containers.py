"""What a container takes away. ferrule works on, and `stats()` says what it cost."""

import ctypes
import errno
import os
import platform
import struct

import ferrule
from tests.faults import hosts, kit
from tests.faults.kit import PATIENCE, SIZES, background, payload
from tests.faults.puppet import Puppet


def serve(my, address=kit.LOOPBACK):
    my.listener = ferrule.listen(address)
    return my.listener.address


def echo_and_report(my):
    kit.accept_in(my)
    kit.echo(my.connection)
    return my.connection.stats()


def talk(connection):
    for number, size in enumerate(SIZES * 2):
        connection.send(payload(number, size))
        assert connection.recv(timeout=PATIENCE) == payload(number, size)
    return connection.stats()


def exchange(front, server):
    """Returns the stats of the client, which is this process, and of the server."""
    address = server.call(serve)
    server.start(echo_and_report)
    with front.connect(address) as connection:
        ours = talk(connection)
    return ours, server.result()


def refuse_cross_process_copy(my):
    """As a container's seccomp profile does, in every thread."""
    seccomp, read, write = {"x86_64": (317, 310, 311), "aarch64": (277, 270, 271)}[
        platform.machine()
    ]
    program = [
        (0x20, 0, 0, 0),  # load the call's number
        (0x15, 2, 0, read),
        (0x15, 1, 0, write),
        (0x06, 0, 0, 0x7FFF0000),  # allow
        (0x06, 0, 0, 0x00050000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    libc, no_new_privileges = ctypes.CDLL(None), 38
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    return libc.prctl(no_new_privileges, 1, 0, 0, 0), libc.syscall(seccomp, 1, 1, described)


def test_cross_process_copy_refused(front, peer):
    assert peer.call(refuse_cross_process_copy) == (0, 0)
    ours, theirs = exchange(front, peer)
    assert ours["transport"] == "shm"
    assert "could not copy" in ours["slow_path"]
    assert "seccomp" in theirs["slow_path"]


def test_cross_process_copy_refused_only_later(front, peer):
    with kit.connect_to(peer, front, "shm") as connection:
        peer.call(lambda my: setattr(my, "echo", background(kit.echo, my.connection)))
        talk(connection)
        assert peer.call(refuse_cross_process_copy) == (0, 0)
        assert talk(connection)["slow_path"]


def test_no_dev_shm_or_proc(front):
    hosts.require_namespaces()
    with Puppet("unshare", "-rm") as server:
        server.call(serve)
        server.call(
            hosts.run, *(f"mount -t tmpfs -o ro none {path}" for path in ("/dev/shm", "/proc"))
        )
        assert exchange(front, server)[0]["transport"] == "shm"


def test_another_pid_namespace(front):
    hosts.require_namespaces()
    with Puppet("unshare", "-rpf", "--kill-child") as server:
        ours, theirs = exchange(front, server)
    assert ours["transport"] == "shm"
    assert "PID namespace" in theirs["slow_path"]


def test_another_user(front):
    """Only root can become another user. Anyone else gets a user namespace, which is as foreign."""

    def become_nobody(my):
        kit.round_trip(*kit.pair(ferrule, "shm"))  # loads modules that nobody may be able to read
        os.setuid(65534)

    if not (is_root := os.geteuid() == 0):
        hosts.require_namespaces()
    with Puppet(*() if is_root else ("unshare", "-U")) as server:
        if is_root:
            server.call(become_nobody)
        ours, theirs = exchange(front, server)
    assert ours["transport"] == "shm"
    assert "two copies" in theirs["slow_path"]
    assert ours["slow_path"]


def connect_from(my, front_name, address, bystander_address=kit.LOOPBACK):
    kit.start_bystander(my, front_name, "tcp", bystander_address)
    with kit.front_named(front_name).connect(address) as connection:
        stats = talk(connection)
    kit.finish_bystander(my)
    return stats, connection.local_address.host


def test_one_cpu_and_no_locked_memory(front_name):
    confined = "taskset", "--cpu-list", min(os.sched_getaffinity(0)), "prlimit", "--memlock=0"
    with Puppet(*confined) as server, Puppet(*confined) as client:
        address = server.call(serve)
        server.start(echo_and_report)
        assert client.call(connect_from, front_name, address)[0]["transport"] == "shm"


def test_ipv6_only(front_name):
    with hosts.two_hosts() as (near, far):
        for host, address in (near, "2001:db8::1"), (far, "2001:db8::2"):
            host.call(hosts.run, "ip -4 address flush dev lo", "ip -4 address flush dev cable")
            host.call(hosts.run, f"ip address add {address}/64 dev cable nodad")
        port = far.call(serve, "[::]:0").port
        far.start(echo_and_report)
        stats, _ = near.call(connect_from, front_name, f"[2001:db8::2]:{port}", "[::1]:0")
        assert stats["transport"] == "tcp"
        near.call(lambda my: kit.round_trip(*kit.pair(ferrule, "shm", "[::1]:0")))


def test_same_bridge_address_on_both_hosts(front_name):
    bridge = "ip link add name docker0 up type bridge", "ip address add 172.17.0.1/16 dev docker0"
    with hosts.two_hosts() as (near, far):
        for host in near, far:
            host.call(hosts.run, *bridge)
        port = far.call(serve, "0.0.0.0:0").port
        near.call(serve, f"172.17.0.1:{port}")  # a decoy, which accepts nobody
        far.start(echo_and_report)
        stats, local_host = near.call(connect_from, front_name, f"{hosts.FAR}:{port}")
    assert (stats["transport"], local_host) == ("tcp", hosts.NEAR)
    assert "another host" in stats["passed_over"]["shm"]
