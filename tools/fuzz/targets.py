"""One function for each parser, with inputs to start from. It raises if the parser misbehaves."""

import contextlib
import functools

import ml_dtypes
import numpy as np

from ferrule import ProtocolError
from ferrule._api import arrays, trees
from ferrule._api.tree import landing  # noqa: F401 (imported now, so that it is instrumented)
from ferrule._api.tree.rules import MAGIC as TREE_MAGIC
from ferrule._protocol import handshake, nodes, rdma_headers
from ferrule._protocol.handshake import Codec, Hello, Kind
from ferrule._transports.rdma.ucx_header import UcxHeader
from ferrule.compat.libfabric._header import LibfabricHeader
from ferrule.compat.libfabric._xrc import protocol as xrc
from ferrule.compat.ucx import _frames as ucx_frames
from ferrule.sidr import _protocol as sidr
from tools.fuzz import sessions


def in_pieces(data):
    """The first byte says how the rest is cut up."""
    size = data[0] + 1 if data else 1
    return [data[start : start + size] for start in range(1, len(data), size)]


def fuzz_greeting(data):
    codec = Codec(is_server=True)
    try:
        for piece in in_pieces(data):
            codec.unread += piece
            while record := codec.decode():
                kind, body = record
                if kind is Kind.HELLO:
                    hello = Hello.decode(body)
                    assert vars(Hello.decode(hello.encode())) == vars(hello)
                elif kind is Kind.TERMS:
                    assert handshake.Terms.decode(body).peer_address.isprintable()
                else:
                    handshake.transport_named(handshake.decode_note(body)[0])
    except ProtocolError as error:
        assert str(error).isprintable()


def greeting_seeds():
    codec = Codec(is_server=False)
    hello = Hello(True, bytes(16), 1 << 30, 1 << 20, ("shm", "tcp"), b"private")
    start = codec.encode(Kind.HELLO, hello.encode())
    return [b"\x10" + start + codec.encode(kind, handshake.encode_note(2, b"x")) for kind in Kind]


def check_plan(plan, parts):
    """Returns the value, or None if the message was refused."""
    sizes = [len(part) for part in parts[1:]]
    try:
        targets, finish = plan(bytes(parts[0]), sizes)
    except (ProtocolError, ValueError, ImportError) as error:
        assert str(error).isprintable()
        assert not isinstance(error, ValueError) or "still queued" in str(error)
        return None
    buffers = [memoryview(target) for target in targets if type(target) is not int]
    skipped = sum(target for target in targets if type(target) is int)
    assert skipped + sum(buffer.nbytes for buffer in buffers) == sum(sizes)
    assert not any(buffer.readonly for buffer in buffers)
    return finish()


def fuzz_arrays(data):
    description, _, content = data.partition(b"\n")
    parts = [bytearray(b"\x89array1" + description), bytearray(content)]
    check_plan(arrays.planner(np.zeros((2, 3))), parts)
    try:
        array = arrays.decode(parts)
    except (ProtocolError, ImportError) as error:
        assert str(error).isprintable()
    else:
        assert not array.dtype.hasobject
        assert array.nbytes == len(content)
        if array.nbytes:
            assert len(array.tobytes()) == len(content)


def array_seeds():
    record = np.dtype([("a", "<i4", (2,)), ((("title", b"1"), "b"), [("c", "S3")])], align=True)
    dtypes = ["<f8", ">i2", "?", "U2", "M8[ns]", "V3", record, ml_dtypes.bfloat16]
    encoded = [arrays.encode(np.zeros((2, 3), dtype, "F")) for dtype in dtypes]
    return [description[7:] + b"\n" + bytes(content) for description, content in encoded]


def sample_trees():
    import torch  # here, since it is slow to import and only these targets need it

    weight = np.zeros((2, 3), "f4")
    return [
        [None, True, -(2**70), 1.5, "text", b"data", {1: (), "a": {}}],
        {"a": weight, "tied": weight, "turned": weight.T, "odd": np.zeros(3, "u1")},
        (np.zeros(1, "i2,S3"), np.zeros(0, ml_dtypes.bfloat16), np.int8(1), bytes(1024)),
        torch.nn.BatchNorm1d(2).bfloat16().state_dict(),
    ]


@functools.cache
def tree_plans():
    return [trees.planner(tree) for tree in sample_trees()]


def tree_parts(data):
    """The first byte counts the later parts, and two bytes give the size of each."""
    count = data[0] % 4 if data else 0
    sizes = [int.from_bytes(data[1 + 2 * n : 3 + 2 * n]) for n in range(count)]
    return [bytearray(TREE_MAGIC + data[1 + 2 * count :]), *map(bytearray, sizes)]


def fuzz_trees(data):
    parts = tree_parts(data)
    try:
        tree = trees.decode(parts)
    except (ProtocolError, ImportError) as error:
        assert str(error).isprintable()
    else:
        assert trees.encode(tree)[0].startswith(TREE_MAGIC), "what arrives can be sent on"


def fuzz_tree_plans(data):
    for plan in tree_plans():
        check_plan(plan, tree_parts(data))


def tree_seeds():
    seeds = []
    for description, *parts in map(trees.encode, sample_trees()):
        lists = [part if type(part) is list else [part] for part in parts]
        sizes = [sum(memoryview(piece).nbytes for piece in part).to_bytes(2) for part in lists]
        seeds.append(bytes([len(parts)]) + b"".join(sizes) + description[len(TREE_MAGIC) :])
    return seeds


FIELDS = xrc.Fields(False, 1, 0, 5, 9)
HEADERS = [
    LibfabricHeader(),
    UcxHeader(),
    rdma_headers.FerruleHeader(1 << 30, 1 << 20),
    sidr.RequestHeader(),
    sidr.MessageHeader(),
    xrc.XrcHeader(FIELDS),
    xrc.XrcHeader(),
]


def fuzz_private_data(data):
    for header in HEADERS:
        assert isinstance(header.refusal(data, "peer"), OSError)
        with contextlib.suppress(ProtocolError, ConnectionError):
            assert header.unpack(data, "peer") in data
    for kind in sidr.Message, sidr.Receipt, xrc.Fields:
        with contextlib.suppress(ProtocolError):
            assert data.startswith(kind.unpack(data, "peer").pack())
    with contextlib.suppress(ProtocolError):
        assert nodes.Note.parse(data).pack() == data
    nodes.parse_hello(data)


def private_data_seeds():
    packed = [pack(b"data") for header in HEADERS for pack in (header.pack, header.pack_reject)]
    message = sidr.Message(1, b"data", bytes(8), 5, 3, 60)
    return [*packed, message.pack(), sidr.Receipt.BUSY.pack(), nodes.pack_hello(bytes(16))]


def ucx_frames_of(pieces):
    parser, frames = ucx_frames.Parser(expect_magic=True), []
    with contextlib.suppress(ProtocolError):
        for piece in pieces:
            parser.feed(piece)
            while (frame := parser.next_frame()) is not None:
                frames.append(frame)
    return frames


def fuzz_ucx(data):
    frames = ucx_frames_of(in_pieces(data))
    assert frames == ucx_frames_of([data[1:]])
    assert frames == ucx_frames_of(map(ucx_frames.pack, frames))
    for frame in frames:
        if isinstance(frame, ucx_frames.Request):
            assert str(frame.sender).endswith(f":{frame.sender.port}")
    with contextlib.suppress(ValueError):
        ucx_frames.parse_endpoint(data[10:], data[:10])


def ucx_seeds():
    address = ucx_frames.Sockaddr.of("::1", 7)
    frames = [
        ucx_frames.Magic(),
        ucx_frames.Request(address, 1),
        *ucx_frames.Signal,
        ucx_frames.Message(3, b"data"),
        ucx_frames.Flush(1),
        ucx_frames.Flushed(1),
        ucx_frames.Keepalive(),
    ]
    endpoint = ucx_frames.pack_endpoint(address, 1) + ucx_frames.pack_device(address, None)
    return [b"\x07" + b"".join(map(ucx_frames.pack, frames)), endpoint]


TARGETS = {
    "greeting": (fuzz_greeting, greeting_seeds),
    "frames": (sessions.fuzz_frames, sessions.frame_seeds),
    "ring": (sessions.fuzz_ring, sessions.ring_seeds),
    "arrays": (fuzz_arrays, array_seeds),
    "trees": (fuzz_trees, tree_seeds),
    "tree-plans": (fuzz_tree_plans, tree_seeds),
    "private-data": (fuzz_private_data, private_data_seeds),
    "ucx": (fuzz_ucx, ucx_seeds),
}
