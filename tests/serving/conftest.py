from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule


@pytest.fixture(params=["tcp", "shm"])
def pair(request):
    """Makes both ends of a new connection, in this process."""
    made = []

    def pair(**options):
        accepted = pool.submit(listener.accept, timeout=60)
        made.extend([ferrule.connect(listener.address, **options), accepted.result()])
        return made[-2:]

    with (
        ThreadPoolExecutor(1) as pool,
        ferrule.listen(f"{request.param}://127.0.0.1:0") as listener,
    ):
        yield pair
    for connection in made:
        connection.abort()
