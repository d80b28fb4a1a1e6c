import numpy as np
import pytest

import ferrule
from tests.gpu.values import LARGE, RING, noise, same

SIDES = pytest.mark.parametrize("sides", ["dd", "dh", "hd"])  # the region's, then the caller's


def placed(gpu, side, values):
    return gpu.put(values) if side == "d" else values.copy()


def joined(gpu, buffers):
    return np.concatenate([b if isinstance(b, np.ndarray) else gpu.get(b) for b in buffers])


@SIDES
def test_get_and_put(gpu, connect, sides):
    near, far = connect()
    values, update = noise(LARGE + 7), noise(LARGE, seed=1)
    exposed, target = placed(gpu, sides[0], values), placed(gpu, sides[1], np.zeros(LARGE, "u1"))
    with ferrule.register(exposed), far.expose(exposed, writable=True) as region:
        near.get(region.key, target, offset=7)
        assert same(joined(gpu, [target]), values[7:])
        near.put(region.key, placed(gpu, sides[1], update), offset=2)
        values[2:-5] = update
        assert same(joined(gpu, [exposed]), values)
        with pytest.raises(ferrule.AccessDenied, match="out of bounds"):
            near.get(region.key, target, offset=8)
    with pytest.raises(ferrule.AccessDenied, match="closed"):
        near.put(region.key, target)


@SIDES
@pytest.mark.parametrize("block", [4096, 1001])
def test_batches_across_buffers(gpu, connect, sides, block):
    near, far = connect()
    count = (RING + RING // 2) // block
    random, values = np.random.default_rng(0), noise(count * block)
    theirs = [placed(gpu, sides[0], part) for part in np.array_split(values, 3)]
    theirs[1] = np.array_split(values, 3)[1].copy()
    ours = [placed(gpu, sides[1], part) for part in np.array_split(np.zeros_like(values), 2)]
    pages, places = random.permutation(count), random.permutation(count)
    expected = np.zeros((count, block), "u1")
    expected[places] = values.reshape(count, block)[pages]
    with far.expose(theirs, writable=True) as region:
        offsets = gpu.put(pages * block)
        near.get_many(region.key, offsets, block, into=ours, at=places * block, notify=b"got")
        assert far.recv() == b"got"
        assert same(joined(gpu, ours), expected.ravel())

        putting = near.iput_many(region.key, places * block, block, data=ours, notify=b"put")
        assert far.recv() == b"put"
        assert same(joined(gpu, theirs).reshape(count, block)[places], expected)
        putting.wait()
        near.get_many(region.key, [0, 1], 0, into=ours, notify=b"empty")
        assert far.recv() == b"empty"


def test_many_accesses_share_a_region(gpu, connect):
    near, far = connect()
    old, new = noise((4, LARGE)), noise((2, LARGE), seed=1)
    exposed, targets = gpu.put(old), [gpu.put(np.zeros(LARGE, "u1")) for _ in range(2)]
    with far.expose(exposed, writable=True) as region:
        accesses = [
            *(near.iput(region.key, gpu.put(new[n]), offset=n * LARGE) for n in range(2)),
            *(near.iget(region.key, targets[n], offset=(2 + n) * LARGE) for n in range(2)),
        ]
        for access in accesses:
            access.wait()
    assert same(gpu.get(exposed), np.concatenate([new, old[2:]]))
    assert same(joined(gpu, targets), old[2:].ravel())


def test_a_read_only_region_refuses_puts(gpu, connect):
    near, far = connect()
    exposed = gpu.put(noise(100))
    with far.expose(exposed) as region, pytest.raises(ferrule.AccessDenied, match="writable"):
        near.put(region.key, gpu.put(np.zeros(100, "u1")))
    assert same(gpu.get(exposed), noise(100))
