import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule._base.address import parse_address


@pytest.mark.parametrize(
    ("given", "host", "port", "text"),
    [
        ("localhost:80", "localhost", 80, "localhost:80"),
        ("  TCP://10.0.0.1:1/ ", "10.0.0.1", 1, "tcp://10.0.0.1:1"),
        ("rdma://[fe80::1%eth0]:65535", "fe80::1%eth0", 65535, "rdma://[fe80::1%eth0]:65535"),
        ("[::]:0", "::", 0, "[::]:0"),
        (("::1", 5), "::1", 5, "[::1]:5"),
        (("localhost", "7000"), "localhost", 7000, "localhost:7000"),
        (("localhost", np.int64(7000)), "localhost", 7000, "localhost:7000"),
        (("localhost", np.array(7000)), "localhost", 7000, "localhost:7000"),
        (("node-7.example.org", 5), "node-7.example.org", 5, "node-7.example.org:5"),
    ],
)
def test_address_is_read_and_its_text_reads_back(given, host, port, text):
    address = parse_address(given)
    assert (address.host, address.port, str(address)) == (host, port, text)
    assert type(address.port) is int
    assert parse_address(text) == address == parse_address(address)


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("", "no port"),
        ("localhost", "no port"),
        ("[::1]", "no port"),
        ("localhost:http", "port 'http'"),
        ("localhost:65536", "port 65536"),
        ("localhost:-1", "port '-1'"),
        ("tcp://localhost:1/path", "port '1/path'"),
        (":80", "no host"),
        ("*:80", "host '\\*'; for every interface write 0.0.0.0"),
        (("*", 80), "for every interface write 0.0.0.0"),
        ("0:80", "host '0'"),
        ("a b:80", "host 'a b'"),
        ("[nonsense]:80", "host"),
        ("::1:80", "brackets"),
        ("udp://localhost:80", "scheme 'udp'"),
        (("localhost", "8o"), "port '8o'"),
        (("localhost", "65536"), "port 65536"),
        (("localhost", 80.0), "port 80.0"),
        (("localhost", True), "port True"),
        (("localhost", np.array([80, 81])), "port array"),
        (("localhost", 80, 0), "two items"),
    ],
)
def test_malformed_address_names_the_part_at_fault(given, fault):
    with pytest.raises(ValueError, match=fault):
        parse_address(given)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, {"max_bufered": 1}),
        (TypeError, {"transports": "tcp"}),
        (ValueError, {"transports": []}),
        (ValueError, {"transports": ["udp"]}),
        (ValueError, {"transports": ["shm"]}),
        (ValueError, {"peer_timeout": 0}),
        (ValueError, {"spin": float("nan")}),
        (TypeError, {"max_buffered": 1.5}),
        (ValueError, {"max_message_size": 0}),
        (ValueError, {"secret": b""}),
        (TypeError, {"secret": True}),
        (TypeError, {"secret": 0}),
        (TypeError, {"peer_timeout": None}),
        (ValueError, {"silence_timeout": 0}),
        (ValueError, {"silence_timeout": float("inf")}),
        (TypeError, {"silence_timeout": "5"}),
        (TypeError, {"dualstack_ipv6": None}),
        (ValueError, {"timeout": -1}),
    ],
)
@pytest.mark.parametrize("call", [ferrule.listen, ferrule.connect])
def test_bad_option_is_refused(call, error, arguments):
    with pytest.raises(error):
        call("tcp://127.0.0.1:1", **arguments)


@pytest.mark.parametrize("host", ["127.0.0.2", "0.0.0.0", "[::]", "[::ffff:0.0.0.0]"])
def test_accepted_connection_knows_the_address_that_was_dialed(host):
    with ferrule.listen(f"tcp://{host}:0") as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(listener.accept, timeout=30)
        dialed = f"127.0.0.2:{listener.address.port}"
        with ferrule.connect(dialed) as client, accepting.result() as server:
            assert str(server.local_address) == str(client.peer_address) == dialed
            assert server.peer_address == client.local_address


def test_listener_on_every_ipv6_address_can_leave_ipv4_out():
    with ferrule.listen("[::]:0", dualstack_ipv6=False) as listener:
        socket.create_connection(("::1", listener.address.port)).close()
        with pytest.raises(ConnectionRefusedError):
            ferrule.connect(("127.0.0.1", listener.address.port))
