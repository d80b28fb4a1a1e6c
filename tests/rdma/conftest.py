"""The tests in guest/ need RDMA devices, so they are collected only where tools/rdma-vm made some.

Mark one that needs Soft-RoCE or Soft-iWARP with `@pytest.mark.provider("rxe")` or `("siw")`.
"""

import os
from pathlib import Path

GUEST_TESTS = Path(__file__).parent / "guest"
PROVIDER = os.environ.get("RDMA_VM_PROVIDER")

collect_ignore_glob = ["test_*.py"] if PROVIDER else ["guest"]


def pytest_configure(config):
    config.addinivalue_line("markers", "provider(name): needs this kind of RDMA device")


def pytest_collection_modifyitems(config, items):
    def belongs_here(item):
        if marker := item.get_closest_marker("provider"):
            return marker.args[0] == PROVIDER
        return PROVIDER is not None or GUEST_TESTS not in item.path.parents

    config.hook.pytest_deselected(items=[item for item in items if not belongs_here(item)])
    items[:] = filter(belongs_here, items)
