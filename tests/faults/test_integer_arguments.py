"""Whatever stands for an integer will do for an offset or a tag."""

import numpy as np
import pytest

from tests.faults import kit
from tests.faults.kit import PATIENCE


def test_arrays_and_tensors_of_no_dimensions(front, transport):
    import torch

    client, server = kit.pair(front, transport)
    with client, server, server.expose(memory := bytearray(b"abcdef"), writable=True) as region:
        for two in torch.tensor(2), torch.arange(5, dtype=torch.int32)[2], np.array(2), np.uint8(2):
            client.get(region.key, into := bytearray(3), offset=two)
            assert into == b"cde"
            client.get_many(region.key, [two], two, into=into)
            assert into == b"cde"
            client.put(region.key, b"c", offset=two)
            client.send(b"x", tag=two)
            assert server.recv(tag=2, timeout=PATIENCE) == b"x"
        for wrong in torch.tensor(2.0), torch.tensor([1, 2]), np.array(2.0):
            with pytest.raises(TypeError):
                client.put(region.key, b"!", offset=wrong)
        assert memory == b"abcdef"
