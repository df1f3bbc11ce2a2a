"""The n-gram table stays on disk, however large it is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hipfire_cli.weights.tensor import Q8_0
from tests.support import gguf_edit
from tests.support.accuracy import TINY

TABLE, TABLE_BYTES = "per_layer_token_embd.weight", 30 * 10**9

# In a process of its own, whose peak is the model's alone.
MEASURE = """
import json, random, re, sys
from pathlib import Path
import numpy as np
from hipfire_cli.runtime.feed import TableReader
from hipfire_cli.engine import Engine, Options

read, rows_read = TableReader.read, set()
TableReader.read = lambda reader, rows: rows_read.update(np.ravel(rows).tolist()) or read(reader, rows)
with Engine(sys.argv[1], device=sys.argv[2], context=4096) as engine:
    prompt = "".join(random.Random(0).choices([chr(code) for code in range(32, 127)], k=2000))
    engine.generate(prompt, Options(raw=True, max_tokens=32, ignore_eos=True)).result()
peak = int(re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
print(json.dumps({"peak": peak, "rows": len(rows_read), "last_row": max(rows_read)}))
"""


def with_sparse_table(path, rows):
    metadata, tensors = gguf_edit.read(TINY)
    heads, width = len(metadata["qwen4exp.ple.head_offsets"]), tensors.pop(TABLE).shape[1]
    metadata["qwen4exp.ple.head_offsets"] = np.arange(heads, dtype=np.uint64) * (rows // heads)
    metadata["qwen4exp.ple.head_vocab_sizes"] = np.full(heads, rows // heads - 1, np.uint64)
    gguf_edit.write(path, metadata, tensors | {TABLE: gguf_edit.Packed(Q8_0, (rows, width), np.empty(0))})
    os.truncate(path, path.stat().st_size + rows * Q8_0.row_bytes(width))
    return path


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_resident_memory_does_not_grow_with_the_table(tmp_path, device):
    def measure(rows):
        path = with_sparse_table(tmp_path / "model.gguf", rows)
        try:
            return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, path, device]))
        finally:
            path.unlink()

    rows = TABLE_BYTES // Q8_0.block_bytes
    small, huge = measure(16_000), measure(rows)
    print(f"{small=} {huge=}")
    assert huge["rows"] > 10_000 and huge["last_row"] > 0.99 * rows
    # Mapping the table would add at least a page for each row that was read: 40 MB.
    assert huge["peak"] - small["peak"] < 20e6
