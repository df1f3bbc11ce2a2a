import numpy as np
import pytest

from hipfire_cli.errors import ModelError
from hipfire_cli.runtime.feed import TableReader
from hipfire_cli.weights.tensor import Q8_0, Table, Tensor


@pytest.mark.parametrize("count", [1, 64, 1025, 9001])
def test_rows_arrive_in_order_until_the_file_is_cut(cpu, tmp_path, count):
    random, path = np.random.default_rng(0), tmp_path / "table"
    data = random.integers(0, 256, (300, 68), np.uint8)
    path.write_bytes(b"header" + data.tobytes())
    target, array = cpu.allocate_shared((count, 68), np.uint8)
    reader = TableReader(Table(Tensor("table", Q8_0, (300, 64), path, 6, data)), target)
    rows = [*random.integers(0, 299, count - 1), 299]
    reader.read(rows)
    assert (array == data[rows]).all()

    path.write_bytes(b"header" + data.tobytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        reader.read(rows)
