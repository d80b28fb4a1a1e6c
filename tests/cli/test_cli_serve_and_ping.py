import contextlib
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._cli.service import WELCOME
from tests.certificates import Authority
from tests.cli import command


@pytest.fixture
def server():
    with command.serving() as process:
        yield process


def test_ping_reports_the_transport_and_the_times(server):
    report = command.report("ping", server.address, "--count", 7, "--size", "4K")
    assert (report["transport"], report["passed_over"]) == ("shm", {})
    assert (report["peer"], report["count"], report["size"]) == (server.address, 7, 4096)
    times = report["round_trip_seconds"]
    assert 0 < times["min"] <= times["median"] <= times["max"]
    assert report["connect_seconds"] > 0
    assert server.event()["transport"] == "shm"
    assert server.event()["messages"] == 7


def test_ping_says_why_better_transports_were_passed_over():
    with command.serving("--transport", "tcp") as server:
        lines = command.run("ping", server.address).stdout.splitlines()
    assert re.fullmatch(rf"connected to {server.address} over tcp in [0-9.]+ [um]?s", lines[0])
    assert lines[1].startswith("  not shm: at the server")
    assert lines[2].startswith("  not rdma: ")
    assert lines[3].startswith("100 round trips of 8 B: min ")


def test_verbose_logs_name_the_peer(server):
    done = command.run("-v", "ping", server.address)
    assert f"ferrule: {server.address}: connected over shm" in done.stderr


def test_serve_echoes_for_any_program_and_outlives_one_that_fails(server):
    with ferrule.connect(server.address) as staying:
        ferrule.connect(server.address).abort()
        while server.event()["event"] != "failed":
            pass
        for message in (b"hello", b"", bytes(100_000), b"again"):
            staying.send(message)
            assert staying.recv(timeout=30) == message


def test_serve_rejects_private_data_that_it_does_not_know(server):
    with pytest.raises(ferrule.Rejected, match="takes no private data"):
        ferrule.connect(server.address, private_data=b"\x1b[2J")
    assert server.event()["event"] == "rejected"


def test_serve_bounds_its_clients_and_their_messages(server):
    with contextlib.ExitStack() as stack:
        for _ in range(32):
            client = stack.enter_context(ferrule.connect(f"tcp://{server.address}"))
        assert "32 clients already" in command.failure(4, "ping", server.address)
        with pytest.raises(ferrule.MessageTooLarge):
            client.send(bytes((64 << 20) + 1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_ends_quietly_on_a_signal(server, number):
    client = ferrule.connect(server.address)
    server.event()
    server.send_signal(number)
    assert (server.stderr.read(), server.wait()) == ("", 0)
    with pytest.raises(ferrule.Closed):
        client.recv(timeout=30)


def test_serve_names_a_port_that_is_taken(server):
    line = command.failure(1, "serve", server.address)
    assert line == f"ferrule: listening: cannot listen on {server.address}: Address already in use"


def test_the_secret_comes_from_the_environment_or_a_file(tmp_path):
    file = tmp_path / "secret"
    file.write_text("open sesame\n")
    with command.serving("--secret-file", file) as server:
        assert command.report("ping", server.address, FERRULE_SECRET="open sesame")["count"]
        for wrong in ({}, {"FERRULE_SECRET": "guess"}):
            assert "same secret" in command.failure(4, "ping", server.address, **wrong)
        assert "turned away: the client has no secret" in server.stderr.readline()


def test_no_encrypt_takes_both_sides():
    with command.serving("--no-encrypt", "-t", "tcp", FERRULE_SECRET="word") as server:
        for words, encrypted in ([], True), (["--no-encrypt"], False):
            report = command.report("ping", server.address, *words, FERRULE_SECRET="word")
            assert report["encrypted"] == encrypted


def test_certificates_are_checked_both_ways(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("both")
    trust, identity = ["--ca", authority.file], ["--cert", cert, "--key", key]
    with command.serving(*trust, *identity, "-t", "tcp") as server:
        ping = "ping", server.address
        assert command.report(*ping, *trust, *identity)["encrypted"]
        assert "certificate required" in command.failure(4, *ping, *trust)
        assert "mismatch" in command.failure(4, *ping, *trust, "--server-hostname", "other.test")
        assert "does not use ssl" in command.failure(4, *ping)
        assert "reading the certificates" in command.failure(2, *ping, "--ca", tmp_path / "none")
    assert "needs --cert" in command.failure(2, "serve", "127.0.0.1:0", *trust)


def test_serve_takes_its_secret_and_transports_from_the_environment():
    with command.serving(FERRULE_SECRET="open sesame", FERRULE_TRANSPORTS="tcp") as server:
        report = command.report("ping", server.address, FERRULE_SECRET="open sesame")
        assert report["transport"] == "tcp"
        assert "same secret" in command.failure(4, "ping", server.address)
        assert "FERRULE_SECRET is empty" in command.failure(
            2, "ping", server.address, FERRULE_SECRET=""
        )


def test_nobody_listening_is_status_3():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound.getsockname()[1]}"
        for name in ("ping", "bench"):
            line = command.failure(3, name, address)
            assert line == f"ferrule: connecting: nobody is listening at {address}"


def test_a_timeout_names_the_step():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        line = command.failure(3, "ping", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", 2)
    assert "waiting for the hello" in line


def test_a_demanded_transport_that_the_server_lacks_is_status_5():
    with command.serving("--transport", "tcp") as server:
        for name in ("ping", "bench"):
            assert "shm: at the server" in command.failure(5, name, f"shm://{server.address}")


def test_ping_checks_any_listener_and_its_application_sees_nothing():
    listener = ferrule.listen("127.0.0.1:0", ping_reply=b"v2\x1b[2J", secret="s")
    with ThreadPoolExecutor() as pool, listener:
        accepted = pool.submit(listener.accept)
        report = command.report("ping", listener.address, FERRULE_SECRET="s")
        text = command.run("ping", f"tcp://{listener.address}", FERRULE_SECRET="s").stdout
        assert "same secret" in command.failure(4, "ping", listener.address)
        with ferrule.connect(listener.address, private_data=b"first", secret="s"):
            assert accepted.result().private_data == b"first"
    assert (report["transport"], report["count"], report["reply"]) == ("shm", 0, "v2\x1b[2J")
    assert "it is listening, and says 'v2\\x1b[2J'" in text


def test_ping_checks_a_node():
    with ferrule.Node("127.0.0.1:0") as node:
        assert command.report("ping", node.address)["reply"] == ""


def test_another_application_is_sent_no_message():
    with ferrule.listen("127.0.0.1:0") as listener, ThreadPoolExecutor() as pool:
        line = pool.submit(command.failure, 1, "bench", listener.address)
        with pytest.raises(ferrule.PeerLost):
            listener.accept(timeout=60).probe(timeout=60)
        assert "is not `ferrule serve`" in line.result()


def test_an_echo_that_differs_is_a_failure():
    listener = ferrule.listen("127.0.0.1:0", ping_reply=WELCOME)
    with listener, ThreadPoolExecutor() as pool:
        line = pool.submit(command.failure, 1, "ping", listener.address, "--size", 1000)
        connection = listener.next_request(timeout=60).accept(WELCOME)
        first = connection.recv(timeout=60)
        connection.send(first)
        connection.recv(timeout=60)
        connection.send(first)
        assert "exchanging messages over shm" in line.result()
        assert "other bytes" in line.result()


def test_ctrl_c_is_one_line_and_status_130(server):
    words = ["ping", server.address, "--count", 10_000_000]
    with command.started(*words, stdout=subprocess.DEVNULL) as ping:
        server.event()
        ping.send_signal(signal.SIGINT)
        assert (ping.stderr.read(), ping.wait()) == ("ferrule: interrupted\n", 130)
