import json
import os
from dataclasses import replace

import pytest

from hipfire_cli.decoding.costs import CostFile, CostTable

TABLE = CostTable.from_line(10.0, 2.0, 0.7, "calibrated")


@pytest.fixture
def saved(tmp_path):
    file = CostFile(tmp_path / "costs", "a card", "a/model Q8_0.gguf", "device", "f32", "weights", "head")
    file.save(TABLE)
    return file


def load(file):
    notes = []
    return file.load(0.25, notes.append), notes


def test_a_table_comes_back_as_it_was_saved(saved):
    assert load(saved) == (TABLE, [])
    assert list(saved.directory.iterdir()) == [saved.path]
    assert TABLE.fit() == pytest.approx((10, 2))


def test_a_table_in_format_1_opens_whichever_version_wrote_it(saved):
    assert saved.path.name == "a-model-q8-0-gguf-1668fabd4374.json"
    saved.path.write_text(
        '{"format": 1, "hipfire": "0.0.1", "device": "a card", "model": "a/model Q8_0.gguf", '
        '"placement": "device", "state_quant": "f32", "weights": "weights", "drafter": "head", '
        '"rows_ms": [10, 12, 14, 16, 18, 20, 22, 24], "draft_ms": 0.7}'
    )
    assert load(saved) == (TABLE, [])


def test_format_1_s_wide_rows_follow_its_others(saved):
    old = {"format": 1, "rows_ms": TABLE.rows_ms[:8], "wide_rows_ms": [*range(50, 58)]}
    saved.path.write_text(json.dumps(json.loads(saved.path.read_text()) | old))
    assert load(saved)[0].rows_ms == (*TABLE.rows_ms[:8], *range(50, 58))


def test_measured_wide_rows_are_kept_and_a_falling_fit_makes_no_row_free(saved):
    stepped = replace(TABLE, rows_ms=(*TABLE.rows_ms[:8], *range(50, 58)))
    saved.save(stepped)
    assert load(saved) == (stepped, []) and stepped.fit() == pytest.approx((10, 2))
    falling = CostTable(tuple(range(8, 0, -1)), 0, "calibrated").extended()
    assert falling.rows_ms[8:] == (1,) * 8


@pytest.mark.parametrize("field", ["device", "model", "placement", "state_quant"])
def test_a_table_belongs_to_one_setup(saved, field):
    assert load(replace(saved, **{field: "other"})) == (None, [])


def test_another_drafter_keeps_the_rows_and_gets_an_estimated_step(saved):
    assert load(replace(saved, drafter="small model")) == (replace(TABLE, draft_ms=2.5), [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "format"),
        ({"weights": "requantised"}, "stale"),
        ({"rows_ms": [1.0] * 7}, "damaged"),
        ({"rows_ms": [0.0] * 8}, "damaged"),
        ({"rows_ms": [1.0] * 7 + [float("nan")]}, "damaged"),
        ({"rows_ms": "12345678"}, "damaged"),
        ({"wide_rows_ms": [1.0] * 9}, "damaged"),
        ({"wide_rows_ms": [-1.0] * 8}, "damaged"),
        ({"wide_rows_ms": None}, "damaged"),
        ({"draft_ms": -1}, "damaged"),
        ({"draft_ms": 10**400}, "damaged"),
        (b"", "damaged"),
        (b"[]", "damaged"),
        (b"{}", "damaged"),
        (b'{"format": 1, "hipf', "damaged"),
        (b"\xff\x00\xfe", "damaged"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_table_is_ignored_with_a_note(saved, change, cause):
    if isinstance(change, dict):
        change = json.dumps(json.loads(saved.path.read_text()) | change).encode()
    saved.path.write_bytes(change)
    table, [note] = load(saved)
    assert table is None
    assert cause in note and str(saved.path) in note


def test_a_failed_write_leaves_the_old_table(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        saved.save(replace(TABLE, draft_ms=9))
    assert load(saved) == (TABLE, [])
    assert list(saved.directory.iterdir()) == [saved.path]
