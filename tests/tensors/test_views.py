import array
import ctypes
import gc
import mmap
import pickle
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

from ferrule._api import arrays, trees
from ferrule._base.tensors import note_written, view_of
from tests.tensors.engine import Exporter, bits, gather, scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float16),
    *(torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.complex32, torch.complex64, torch.complex128, torch.float4_e2m1fn_x2),
]


def read(value):
    return gather(view_of(value, writable=False))


def assert_refused(value, remedy):
    for call in (
        lambda: view_of(value, writable=False),
        lambda: view_of(value, writable=True),
        lambda: arrays.encode(value),
        lambda: arrays.planner(value),
        lambda: trees.encode({"leaf": value}),
        lambda: trees.planner({"leaf": value}),
    ):
        with pytest.raises(TypeError, match=remedy):
            call()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Exporter], ids=["tensor", "dlpack"])
def test_view_is_the_tensors_own_memory(dtype, wrap):
    memory = bytearray(n % 251 for n in range(24 * dtype.itemsize))
    tensor = torch.frombuffer(memory, dtype=dtype).view(4, 6)
    mirror = np.frombuffer(memory, f"V{dtype.itemsize}").reshape(4, 6)
    for pick in (lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2, 3, ...]):
        view = view_of(wrap(pick(tensor)), writable=True)
        assert gather(view) == pick(mirror).tobytes()
        scatter(changed := gather(view)[::-1], view)
        assert pick(mirror).tobytes() == changed
    assert read(wrap(tensor[:0])) == b""


def test_parameters_and_plain_subclasses_give_their_values():
    class Marked(torch.Tensor):
        pass

    class Loadable(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, *arguments):
            return super().__torch_function__(*arguments)

    tensor = torch.arange(4.0)
    loadable = Loadable(tensor)
    loadable.loader = print
    computed = torch.nn.Parameter(tensor) * 1
    for value in torch.nn.Parameter(tensor), computed, tensor.as_subclass(Marked), loadable:
        assert read(value) == bits(tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_view_outlives_whatever_is_done_to_its_tensor(dtype):
    def fail_to_resize(resizable, size):
        with pytest.raises(RuntimeError, match="not resizable"):
            resizable.resize_(size)

    for change in (
        lambda tensor: tensor.set_(),
        lambda tensor: setattr(tensor, "data", torch.zeros(1)),
        lambda tensor: fail_to_resize(tensor, 1 << 25),
        lambda tensor: fail_to_resize(tensor.untyped_storage(), 0),
    ):
        tensor = torch.ones(1 << 20, dtype=dtype)
        storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
        view = view_of(tensor, writable=True)
        change(tensor)
        del tensor
        gc.collect()
        assert not storage.expired()
        assert gather(view) == bits(torch.ones(1, dtype=dtype)) * (1 << 20)
        del view
        assert storage.expired()


def test_writing_to_a_lazy_clone_leaves_its_original_alone():
    original = torch.ones(4)
    clone = original._lazy_clone()
    scatter(bytes(16), view_of(clone, writable=True))
    assert (original.tolist(), clone.tolist()) == ([1] * 4, [0] * 4)


def test_lazy_tensor_is_sent_as_its_values_and_is_no_target():
    z = torch.complex(torch.arange(12.0), torch.arange(12.0) + 1)
    for lazy in (
        z.conj(),
        z.conj().imag,
        z.conj().view(3, 4).T,
        z.conj()[3:].unfold(0, 4, 1),
        z.conj().imag[2:5].expand(7, 3),
        z.conj()[:0],
    ):
        assert read(lazy) == bits(lazy)
        with pytest.raises(TypeError, match="resolve_conj"):
            view_of(lazy, writable=True)


def test_broadcast_is_never_expanded():
    z = torch.tensor([1 + 2j, 3 + 4j])
    for row in z, z.conj(), z.conj().imag, z.real.bfloat16():
        view = view_of(row.expand(1 << 50, 2), writable=False)
        assert (view.shape, view.strides[0]) == ((1 << 50, 2), 0)
        assert gather(view[-1]) == bits(row)


def shrunk(size, pick=lambda tensor: tensor):
    tensor = pick(torch.ones(8))
    tensor.untyped_storage().resize_(size)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


def with_unit():
    class Measured(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            return super().__torch_function__(*arguments)

    tensor = torch.ones(2).as_subclass(Measured)
    tensor.unit = "m"
    return tensor


def wrapper():
    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments):
            raise AssertionError

    return torch.Tensor._make_wrapper_subclass(Packed, (3,))


class Quantity(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", "m")


REFUSED = {
    "meta": (lambda: torch.ones(3, device="meta"), "to_empty"),
    "fake": (fake, "real tensor"),
    "zero": (lambda: torch._efficientzerotensor(3), "clone"),
    "freed": (lambda: shrunk(0), "freed"),
    "freed at an offset": (lambda: shrunk(0, lambda tensor: tensor[4:]), "freed"),
    "shrunk": (lambda: shrunk(31), "shrunk"),
    "shrunk and strided": (lambda: shrunk(24, lambda tensor: tensor[::2]), "shrunk"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(3)), "plain"),
    "sparse": (lambda: torch.eye(2).to_sparse(), "to_dense"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), "to_dense"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "dequant"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2)]), "unbind"),
    "jagged": (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "unbind"),
    "masked": (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "get_mask"),
    "uninitialized": (torch.nn.UninitializedParameter, "run its module"),
    "wrapper": (wrapper, "plain tensor"),
    "tensor with a unit": (with_unit, "as_subclass"),
    "masked array": (lambda: np.ma.masked_array([1, 2], [0, 1]), "mask"),
    "array with a unit": (lambda: np.ones(2).view(Quantity), "asarray"),
    "objects": (lambda: np.array([None]), "pointers"),
    "objects in a field": (lambda: np.zeros(1, "i4,O").view(np.recarray), "pointers"),
    "variable strings": (lambda: np.array(["a"], "T"), "pointers"),
    "null DLPack": (lambda: Exporter(shrunk(0)), "no memory"),
    "failed DLPack": (lambda: Exporter(torch.ones(1, requires_grad=True)), "detach"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_give_its_values_names_the_remedy(name):
    make, remedy = REFUSED[name]
    assert_refused(make(), remedy)


def test_refused_storage_can_be_allocated_again():
    assert_refused(tensor := shrunk(0), "freed")
    tensor.untyped_storage().resize_(32)
    assert read(tensor.fill_(2)) == bits(torch.full((8,), 2.0))


def test_tensor_inside_a_transform_is_refused():
    def body(tensor):
        assert_refused(tensor, "transform")
        return tensor.sum()

    torch.vmap(body)(torch.ones(2, 3))
    torch.func.grad(body)(torch.ones(3))
    real = torch.ones(3, requires_grad=True)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert_refused(real, "tensor")


def test_sharded_and_pending_tensors_are_refused_and_their_remedies_work(tmp_path, monkeypatch):
    from torch import distributed
    from torch.distributed._functional_collectives import all_reduce
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = torch.nn.Linear(3, 2)
        expected = bits(model.weight)
        fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,)))
        for weight in model.weight, model.state_dict()["weight"]:
            assert_refused(weight, r"to_local\(\).*full_tensor\(\)")
            assert read(weight.to_local()) == read(weight.full_tensor()) == expected
        pending = all_reduce(torch.ones(3), "sum", distributed.group.WORLD)
        assert_refused(pending, r"wait\(\)")
        assert read(pending.wait()) == bits(torch.ones(3))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize(
    "claim",
    [
        {"__dlpack_device__": lambda: (2, 0)},
        {"__cuda_array_interface__": {}},
        {"__cuda_array_interface__": {}, "__dlpack_device__": lambda: (1, 0)},
    ],
)
def test_each_object_is_asked_whether_it_is_on_a_gpu(claim):
    def subclass(base):
        # A tensor has a property of this name, which would hide an object's own attribute.
        class Either(base):
            @property
            def __cuda_array_interface__(self):
                if "__cuda_array_interface__" not in vars(self):
                    raise AttributeError
                return {}

        return Either

    buffer, ndarray, tensor = subclass(bytearray), subclass(np.ndarray), subclass(torch.Tensor)
    for make in (
        lambda: buffer(4),
        lambda: np.zeros(1, "f4").view(ndarray),
        lambda: torch.zeros(1).as_subclass(tensor),
        lambda: Exporter(np.zeros(1, "f4")),
    ):
        host, device = make(), make()
        vars(device).update(claim)
        assert read(host) == bytes(4)
        assert_refused(device, "GPU")
        assert read(host) == bytes(4)
    vars(device := buffer(4)).update(claim)
    with pytest.raises(TypeError, match="GPU"):
        read(pickle.PickleBuffer(device))


def test_dlpack_export_is_held_as_long_as_its_view():
    class Old(Exporter):
        def __dlpack__(self):
            return self.source.__dlpack__()

    for wrap in Exporter, Old:
        source = np.arange(6.0)
        alive = weakref.ref(source)
        view = view_of(wrap(source[::-2]), writable=True)
        del source
        assert alive() is not None
        assert gather(view) == bits(np.array([5.0, 3, 1]))
        del view
        assert alive() is None


def test_buffers_of_every_kind_are_written_in_place(tmp_path):
    values = [
        mmap.mmap(-1, 8),
        array.array("i", [0, 0]),
        (ctypes.c_int16 * 2 * 2)(),
        ctypes.c_double(),
        pickle.PickleBuffer(bytearray(8)),
        np.memmap(tmp_path / "file", "M8[s]", "w+", shape=1),
        np.zeros(1, [("Odd", "m8[s]")]).view(np.recarray),
        np.zeros((1, 1)).view(np.matrix),
        np.zeros(8, ml_dtypes.bfloat16)[::2],
    ]
    for value in values:
        view = view_of(value, writable=True)
        if type(view) is memoryview:
            view = view.cast("B")
        scatter(b"12345678", view)
        note_written(value)
        assert read(value) == b"12345678"
    assert read(np.datetime64(5, "s")) == bits(np.array(5))
    assert read(pickle.PickleBuffer(np.arange(6).reshape(2, 3).T)) == bits(
        np.array([0, 3, 1, 4, 2, 5])
    )


def test_mapping_cannot_be_closed_under_its_view():
    view = view_of(mapping := mmap.mmap(-1, 8), writable=True)
    with pytest.raises(BufferError):
        mapping.close()
    assert gather(view) == bytes(8)


def test_read_only_values_are_no_targets():
    frozen = np.frombuffer(bytes(8))
    for value in frozen, Exporter(frozen), np.float64(0), pickle.PickleBuffer(bytes(8)):
        assert read(value) == bytes(8)
        with pytest.raises(TypeError, match="writable"):
            view_of(value, writable=True)


def test_other_values_are_refused():
    for value, reason in (
        ("text", r"\.encode\(\)"),
        (np.str_("text"), r"\.encode\(\)"),
        ([1], "not list"),
        (None, "not NoneType"),
        ((ctypes.py_object * 1)(None), "pointers"),
        (pickle.PickleBuffer(np.array([None])), "pointers"),
        (pickle.PickleBuffer(np.ma.masked_array([1])), "mask"),
    ):
        with pytest.raises(TypeError, match=reason):
            read(value)


def test_autograd_notices_a_write():
    for pick in (lambda p: p, lambda p: p.detach(), lambda p: p[1:]):
        weight = torch.nn.Parameter(torch.ones(3))
        loss = (weight * weight).sum()
        note_written(pick(weight))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert weight.is_leaf


def test_inference_tensor_is_a_target():
    with torch.inference_mode():
        tensor = torch.ones(2, dtype=torch.bfloat16)
    scatter(bytes(4), view_of(tensor, writable=True))
    note_written(tensor)
    assert tensor.tolist() == [0, 0]


def output_of(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_no_library_is_imported_before_it_is_met():
    script = """
import array, sys
from ferrule._api import trees
from ferrule._base.tensors import note_written, view_of
loaded = lambda: sorted({"numpy", "torch", "ml_dtypes", "msgpack"} & set(sys.modules))
note_written(view_of(array.array("i"), writable=True))
print(loaded())
trees.decode([bytearray(part) for part in trees.encode({"a": [1, bytes(5000)]})])
print(loaded())
import numpy
trees.decode([bytearray(part) for part in trees.encode(numpy.ones(2))])
print(loaded())
"""
    assert output_of(script).splitlines() == ["[]", "['msgpack']", "['msgpack', 'numpy']"]


def test_tensor_without_numpy_asks_for_it():
    script = """
import sys, warnings
warnings.simplefilter("ignore")
sys.modules["numpy"] = None
import torch
from ferrule._base.tensors import view_of
try:
    view_of(torch.ones(1), writable=False)
except ImportError as error:
    print(error)
"""
    assert "pip install numpy" in output_of(script)
