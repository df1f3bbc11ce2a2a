"""The file of busiest experts opens as it was written, and a damaged one counts as none."""

import json

import numpy as np
import pytest

from hipfire_cli.runtime.busiest_experts import read_uses, write_uses


def test_the_first_format_is_read(tmp_path):
    (path := tmp_path / "uses.json").write_text('{"format": 1, "uses": {"blk.0": [3, 0, 9]}}')
    assert {name: own.tolist() for name, own in read_uses(path, 3).items()} == {"blk.0": [3, 0, 9]}


def test_large_counts_shrink_but_keep_their_order_and_none_vanishes(tmp_path):
    write_uses(
        path := tmp_path / "new" / "uses.json", {"blk.0": np.array([1, 0, 2**30, 2**31 - 1], np.int32)}
    )
    rare, unused, busy, busiest = read_uses(path, 4)["blk.0"]
    assert (unused, rare) == (0, 1) and rare < busy < busiest < 2**16


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff\x00", b"[]", b'{"format": 1}', b'{"format": 1, "uses": 4}'),
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"format": 2, "uses": {"blk.0": [1, 2, 3]}}',
        *(
            json.dumps({"format": 1, "uses": {"blk.0": uses}}).encode()
            for uses in (
                [1, 2],
                [1, 2, -3],
                [1, 2, 0.5],
                [1, 2, 2**40],
                [1, 2, 2**80],
                [1, 2, [3]],
                "abc",
                None,
            )
        ),
    ],
)
def test_a_damaged_file_is_ignored(tmp_path, content):
    (path := tmp_path / "uses.json").write_bytes(content)
    assert read_uses(path, 3) == {}


def test_a_file_in_the_folder_s_place_is_left_alone(tmp_path):
    (blocker := tmp_path / "experts").write_text("mine")
    write_uses(blocker / "uses.json", {"blk.0": np.ones(3, np.int32)})
    assert blocker.read_text() == "mine" and read_uses(blocker / "uses.json", 3) == {}
