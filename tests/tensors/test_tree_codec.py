import collections
import enum
import random
import sys
import types

import msgpack
import numpy as np
import pytest
import torch

from ferrule import ProtocolError
from ferrule._api import arrays, trees
from ferrule._api.tree.rules import MAGIC
from tests.contract.test_arrays import assert_same, random_array
from tests.tensors.engine import (
    bits,
    carry,
    land,
    landed,
    peak_of,
    pieces,
    returned,
    size_of,
    zeros_like,
)

PLAIN = [
    *(None, True, False, 0, -1, 2**63, 2**64, -(2**63) - 1, -(7**500), 1.5, -0.0, float("nan")),
    *("", "é\ud800", "long" * 500, b"", b"\0", b"long" * 500),
    *(np.float64(2), np.int8(3), np.bool_(True), np.datetime64(4, "s")),
]
KEYS = ["", "a", "1", "é", 0, 1, -5, 2**70]


def random_tensor(rng):
    dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
    shape = rng.choices([0, 1, 2, 3], [1, 3, 5, 5], k=rng.randint(0, 3))
    values = [rng.randrange(100) for _ in range(2 * int(np.prod(shape)))]
    tensor = torch.tensor(values).to(dtype).view(*shape, 2)[..., 0]
    tensor = tensor.contiguous() if rng.random() < 0.7 else tensor
    return tensor.permute(rng.sample(range(len(shape)), len(shape)))


def random_tree(rng, made, depth=0):
    if depth < 4 and rng.random() < 0.9 - depth / 5:
        children = [random_tree(rng, made, depth + 1) for _ in range(rng.randint(0, 4))]
        kind = rng.choice([list, tuple, dict, collections.OrderedDict])
        keyed = zip(rng.sample(KEYS, len(children)), children, strict=True)
        return kind(keyed if issubclass(kind, dict) else children)
    if rng.random() < 0.3:
        return rng.choice(PLAIN)
    if made and rng.random() < 0.3:
        old = rng.choice(made)
        return rng.choice([old, old[...], old.swapaxes(0, -1) if old.ndim else old, old[None]])
    made.append(rng.choice([random_array, random_tensor])(rng))
    return made[-1]


def blank(rng, tree):
    if isinstance(tree, dict):
        return {key: blank(rng, tree[key]) for key in rng.sample(list(tree), len(tree))}
    if isinstance(tree, list | tuple):
        return [blank(rng, child) for child in tree]
    if isinstance(tree, np.ndarray):
        return zeros_like(rng, tree)
    if isinstance(tree, torch.Tensor):
        return torch.zeros((*tree.shape, rng.choice([1, 2])), dtype=tree.dtype)[..., 0]
    return None


def assert_equal(got, tree, into=None):
    assert type(got) is type(tree)
    if isinstance(tree, dict | list | tuple):
        keys = list(tree) if isinstance(tree, dict) else range(len(tree))
        assert list(got) == keys if isinstance(tree, dict) else len(got) == len(tree)
        for key in keys:
            assert_equal(got[key], tree[key], into and into[key])
    elif isinstance(tree, np.ndarray | torch.Tensor):
        assert (got.dtype, got.shape, bits(got)) == (tree.dtype, tree.shape, bits(tree))
        if into is not None:
            assert got is into
        elif isinstance(tree, np.ndarray):
            assert_same(got, tree)
        else:
            assert got.data_ptr() % got.itemsize == 0
    else:
        assert repr(got) == repr(tree)


def test_random_trees_arrive_and_land():
    for seed in range(400):
        rng = random.Random(seed)
        tree = random_tree(rng, [])
        assert_equal(returned(trees, tree), tree)
        into = blank(rng, tree)
        assert_equal(landed(trees, tree, into), tree, into)


def test_other_containers_arrive_as_plain_ones():
    point = collections.namedtuple("Point", "x y")(1, 2)
    tree = types.MappingProxyType({"a": point, "b": torch.Size([3])})
    assert_equal(returned(trees, tree), {"a": (1, 2), "b": (3,)})


def test_values_made_on_demand_are_not_taken_for_ties():
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return np.full(4, key)

    got = returned(trees, [Lazy({n: None}) for n in range(50)])
    assert [each[n][0] for n, each in enumerate(got)] == list(range(50))


def model(tied=True):
    layers = torch.nn.Embedding(64, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 64)
    if tied:
        layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).bfloat16()


def test_state_dict_loads_back_with_its_metadata_and_ties():
    state = model().state_dict()
    got = returned(trees, state)
    assert_equal(got, state)
    assert got._metadata == state._metadata
    assert got["0.weight"] is got["2.weight"]
    (other := model()).load_state_dict(got, assign=True)
    other(torch.tensor([1, 2])).sum().backward()
    assert other[0].weight.grad is not None


def test_optimizer_state_loads_back():
    trained = model()
    optimizer = torch.optim.AdamW(trained.parameters())
    trained(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    other = torch.optim.AdamW(model().parameters())
    other.load_state_dict(returned(trees, optimizer.state_dict()))
    assert_equal(other.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("tied", [True, False])
def test_tied_model_lands_in_place_and_autograd_notices(tied):
    state, target = model().state_dict(), model(tied)
    loss = target(torch.tensor([1, 2])).sum()
    got = landed(trees, state, target.state_dict())
    assert_equal(target.state_dict(), state)
    assert got._metadata == state._metadata
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_same_memory_travels_once():
    weight, data, text = torch.rand(64, 32), bytes(8192), "x" * 8192
    tree = [weight, weight.detach(), weight.T, weight.view(-1), weight.numpy(), data, data]
    parts = trees.encode([*tree, *[text] * 100])
    assert sum(map(size_of, parts[1:])) == 2 * 8192
    assert len(parts[0]) < 2 * 8192
    got = trees.decode(carry(parts))
    assert_equal(got[:7], tree)
    got[0].zero_()
    assert not any(leaf.any() for leaf in got[:5])


def test_same_memory_with_other_values_is_no_tie():
    z = torch.tensor([[1 + 2j, 3j], [4j, 5j]])
    tree = [z, z.conj(), z.T, z.imag, z.conj().imag, z[0], z[:, 0], z[0, 0].expand(2)]
    assert_equal(returned(trees, tree), tree)


def test_targets_that_would_overwrite_each_other_are_refused():
    with pytest.raises(ValueError, match=r"\['2.weight'\] is tied to tree\['0.weight'\]"):
        landed(trees, model(tied=False).state_dict(), model().state_dict())
    sent, square = np.arange(4.0).reshape(2, 2), np.zeros((2, 2))
    with pytest.raises(ValueError, match="is tied"):
        landed(trees, [sent, sent], [square, square.T])
    assert_equal(landed(trees, [sent, sent.T], [square, square.T]), [sent, sent.T])
    for into in [square, square[0]], [square[0], square[:, 0]], [square, square.view("f4")]:
        with pytest.raises(ValueError, match=r"into\[\d\] shares some"):
            trees.planner(into)
    with pytest.raises(ValueError, match=r"into\['a'\].*broadcast"):
        trees.planner({"a": torch.zeros(1).expand(2)})
    with pytest.raises(TypeError, match=r"into\['a'\]\[0\].*writable"):
        trees.planner({"a": [np.frombuffer(bytes(8))]})


@pytest.mark.parametrize("columns", [3, 300])
def test_interleaved_targets_are_filled(columns):
    sent, into = np.arange(5.0 * columns).reshape(5, -1), np.zeros((5, columns))
    landed(trees, list(sent.T), list(into.T))
    assert np.array_equal(into, sent)


def test_difference_is_named_by_its_path():
    one = np.ones(1)
    sent = {"a": [one, 5], "b\x1b": one.copy()}
    for change, reason in (
        ({"a": [np.zeros(2), 0]}, r"\['a'\]\[0\] has shape"),
        ({"a": [np.zeros(1, "i8"), 0]}, r"\['a'\]\[0\] has dtype float64"),
        ({"a": [np.zeros(1)]}, r"\['a'\]\[1\] is in the message, but not"),
        ({"a": [np.zeros(1), 0, 0]}, r"\['a'\]\[2\] is in `into`, but not"),
        ({"a": [np.zeros(1), np.zeros(())]}, r"\['a'\]\[1\] is a plain value"),
        ({"a": [None, 0]}, r"\['a'\]\[0\] is an array"),
        ({"a": {0: np.zeros(1), 1: 0}}, r"\['a'\] is a sequence"),
        ({7: 0}, r"\[7\] is in `into`"),
        ({"b\x1b": ()}, r"\['b\\x1b'\] is an array"),
    ):
        into = {"a": [np.zeros(1), 0], "b\x1b": np.zeros(1)} | change
        with pytest.raises(ValueError, match=f"^tree{reason}.*still queued"):
            landed(trees, sent, into)


def test_other_message_is_not_taken_for_a_tree():
    for parts in [b""], [b"plain"], arrays.encode(np.ones(1)):
        for receive in trees.decode, lambda parts: land(trees.planner(None), parts):
            with pytest.raises(ValueError, match="not a tree"):
                receive(carry(parts))


def test_missing_library_is_found_before_any_byte_lands(monkeypatch):
    import ml_dtypes

    description, data = trees.encode([ml_dtypes.bfloat16(1)])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ImportError, match="ml_dtypes"):
        trees.planner([0])(description, [size_of(data)])


def test_anything_else_is_refused_with_its_path():
    colour = enum.IntEnum("Colour", "red").red
    for leaf in {1}, 1j, object(), bytearray(1), colour, range(2), msgpack.Timestamp(1):
        with pytest.raises(TypeError, match=rf"^tree\['a'\]\[1\]: .* not {type(leaf).__name__}"):
            trees.encode({"a": (0, leaf)})
    for key in 1.0, True, None, b"a", (1,):
        for take in trees.encode, trees.planner:
            with pytest.raises(TypeError, match=r"\[0\]: a key must be"):
                take([{key: 0}])


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_trees_at_the_limits_arrive():
    for tree in nested(64), [list(range(1000))] * 1000:
        assert returned(trees, tree) == tree
    assert landed(trees, nested(64), nested(64)) == nested(64)


def test_trees_past_the_limits_are_refused():
    cycle, doubling = [], []
    cycle.append(cycle)
    for _ in range(5):
        doubling = [doubling] * 200_000
    for tree, reason in (
        (nested(65), "64 deep"),
        (cycle, "contains itself"),
        (types.MappingProxyType({0: nested(64)}), "64 deep"),
        ([[object()] * 1000] * 1001, "1,000,000 leaves"),  # before any leaf is looked at
        ([0, [None] * 1_000_000], "1,000,000 leaves"),
        ([doubling, 0, 0, 0, 0, 0], "1,000,000 leaves"),
    ):
        for take in trees.encode, trees.planner:
            with pytest.raises(ValueError, match=reason):
                take(tree)
    with pytest.raises(ValueError, match="same hash"):
        trees.encode({n * sys.hash_info.modulus: 0 for n in range(300)})


def test_parts_last_and_small_leaves_keep_away_from_large_ones():
    rng = random.Random(0)
    for count, powers in (20, [0, 30]), (900, [20, 21]), (5000, range(40)), (5000, [3, 17]):
        sizes = [(1 << rng.choice(powers)) + n for n in range(count)]
        parts = trees.encode([np.broadcast_to(np.zeros(1, "u1"), size) for size in sizes])
        assert len(parts) <= 1024
        assert sum(map(size_of, parts[1:])) == sum(sizes)
        for part in parts[1:]:
            leaves = [size_of(piece) for piece in pieces(part)]
            assert sum(leaves) <= max(1 << 16, 16 * 5 * min(leaves))
            assert count > 1000 or len(leaves) == 1 or sum(leaves) <= 1 << 16


def test_thousands_of_leaves_arrive():
    tree = [np.full(n % 700, n, ["u2", "f8", "c16"][n % 3]) for n in range(3000)]
    assert_equal(returned(trees, tree), tree)


def test_large_leaves_are_not_copied_on_either_side():
    weight = np.ones((1024, 2048))
    tree = {"a": weight, "tied": weight, "flat": weight.ravel(), "b": weight[:, ::2]}
    fused = np.zeros((1024, 2, 2048))
    into = {"a": fused[:, 0], "tied": fused[:, 1], "flat": np.zeros(2 * weight.size)[::2]}
    into["b"] = np.zeros((1024, 1024), order="F")
    parts, peak = peak_of(lambda: trees.encode([tree, bytes(0)]))
    assert peak < 1 << 20
    parts = carry(parts)
    assert peak_of(lambda: trees.decode(parts))[1] < 1 << 20

    def receive():
        targets, finish = trees.planner([into, 0])(bytes(parts[0]), [len(p) for p in parts[1:]])
        for target in targets:
            target[...] = 7
        finish()

    assert peak_of(receive)[1] < 4 << 20
    assert all((leaf.view("u8") == 7).all() for leaf in into.values())


def message(kinds, *fields, sizes=()):
    return [MAGIC + msgpack.packb([kinds, *fields]), *map(bytes, sizes)]


F8 = 0, "<f8", "C", 1
COLLIDING = [
    msgpack.ExtType(0, (n * sys.hash_info.modulus).to_bytes(12, "little")) for n in range(300)
]
LIES = {
    "empty": [MAGIC],
    "no nodes": message(b""),
    "no array": [MAGIC + b"\x01"],
    "cut short": [message(b"v", "text")[0][:-1]],
    "more bytes": [message(b"v", 1)[0] + b"\0"],
    "more nodes": message(b"vv", 1),
    "more fields": message(b"v", 1, 2),
    "unknown node": message(b"\x1b", 1),
    "long array": [MAGIC + b"\xdd\xff\xff\xff\xff\xc4\x01v\x01"],
    "long string": [MAGIC + b"\x92\xc4\x01v\xdb\xff\xff\xff\xff"],
    "nested arrays": [MAGIC + b"\x92\xc4\x01v" + b"\xdc\x0f\xff" * 5000],
    "bad text": [MAGIC + b"\x92\xc4\x01v\xa2\xff\x1b"],
    "list as a value": message(b"v", []),
    "timestamp": message(b"v", msgpack.Timestamp(1)),
    "extension": message(b"v", msgpack.ExtType(9, b"")),
    "too deep": message(b"l" * 65 + b"v", *[1] * 65, 0),
    "too many": message(b"l", 1_000_001),
    "children missing": message(b"l", 1_000_000),
    "negative count": message(b"l", -1),
    "key twice": message(b"dvv", 2, "a", "a", 0, 0),
    "float key": message(b"dv", 1, 1.5, 0),
    "colliding keys": message(b"d" + b"v" * 300, 300, *COLLIDING, *[0] * 300),
    "repeat of nothing": message(b"r", 0),
    "large bytes": message(b"b", 1 << 40, sizes=[8]),
    "large array": message(b"a", *F8, 1 << 40, 0, sizes=[8]),
    "huge empty tensor": message(b"p", 0, "<f8", "C", 3, 0, 1 << 62, 1 << 62, 0),
    "part missing": message(b"a", *F8, 1, 0),
    "part too long": message(b"a", *F8, 1, 0, sizes=[9]),
    "part too many": message(b"a", *F8, 1, 0, sizes=[8, 0]),
    "split leaf": message(b"a", *F8, 1, 0, sizes=[4, 4]),
    "unknown layout": message(b"a", 1, 0),
    "unknown block": message(b"a", *F8, 1, 1, sizes=[8]),
    "objects": message(b"a", 0, "|O", "C", 0, 0, sizes=[8]),
    "tie of another size": message(b"laa", 2, *F8, 1, 0, 1, "<f8", "C", 1, 2, 0, sizes=[8]),
    "tie to bytes": message(b"lba", 2, 8, 0, "|u1", "C", 1, 8, 0, sizes=[8]),
    "scalar with a shape": message(b"s", *F8, 1, sizes=[8]),
    "array in metadata": message(b"ma", 0, *F8, 1, 0, sizes=[8]),
}


@pytest.mark.parametrize("name", LIES)
def test_lying_description_is_a_protocol_error_and_allocates_nothing(name):
    assert trees.decode(carry(message(b"a", *F8, 1, 0, sizes=[8]))).tolist() == [0]
    parts, plan = carry(LIES[name]), trees.planner(np.zeros(1))

    def refuse():
        for receive in trees.decode, lambda parts: land(plan, parts):
            with pytest.raises(ProtocolError, match="bad tree") as caught:
                receive(parts)
            assert str(caught.value).isprintable()

    assert peak_of(refuse)[1] < 1 << 20


def test_too_many_leaves_are_refused_before_any_is_read():
    with pytest.raises(ProtocolError, match="1,000,000 leaves"):
        trees.decode(carry(message(b"l" + b"a" * 1_000_001, "no count")))


def test_peer_names_only_dtypes_that_a_tensor_can_have():
    for dtype in ">f8", "<M8[s]", "|S8", "<bfloat16:8":
        with pytest.raises(ProtocolError, match="not one that a tensor has"):
            trees.decode(carry(message(b"p", 0, dtype, "C", 0, 0, sizes=[8])))
    for dtype in "|qint8:1", "|load:1":
        with pytest.raises(ImportError, match="no dtype"):
            trees.decode(carry(message(b"p", 0, dtype, "C", 0, 0, sizes=[1])))
