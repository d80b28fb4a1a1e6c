"""Both ends of a connection are in this process. `near` has the route's front, and `far` blocks.

With FERRULE_TEST_GPU set, as by `make test-gpu`, the devices are real.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from tests.contract.conftest import GUEST, ROUTES, name_of
from tests.contract.fronts import open_front
from tests.gpu import libraries
from tests.gpu.values import RING

REAL = bool(os.environ.get("FERRULE_TEST_GPU"))
LIBRARIES = ["real_cupy", "real_torch"] if REAL else ["fake", "torch_on_host"]
LEFT_OUT = "tcp-asyncio", "tcp-uvloop", "shm-uvloop"  # a front does the same on every transport
collect_ignore = ["test_gpu_fake_device.py"] if REAL else []


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    monkeypatch.setattr("ferrule._base.gpu.arrays.RING_SIZE", RING)


@pytest.fixture(params=LIBRARIES[:1] if GUEST else LIBRARIES)
def gpu(request, monkeypatch):
    return getattr(libraries, request.param)(monkeypatch)


@pytest.fixture
def torch_gpu(monkeypatch):
    return getattr(libraries, LIBRARIES[1])(monkeypatch)


@pytest.fixture
def fake(monkeypatch):
    return libraries.fake(monkeypatch)


@pytest.fixture(params=[route for route in ROUTES if name_of(route) not in LEFT_OUT], ids=name_of)
def connect(request):
    route, ends = request.param, []
    front = open_front(route.front)

    def connect(**options):
        options |= route.options
        with ferrule.listen(route.address, **options) as listener, ThreadPoolExecutor() as pool:
            accepting = pool.submit(listener.accept, timeout=60)
            ends.append(front.connect(listener.address, source=route.source, **options))
            ends.append(accepting.result())
        assert ends[-1].transport == route.transport
        return ends[-2:]

    yield connect
    for end in ends:
        end.abort()
    if route.front != "blocking":
        front.loop.close()
