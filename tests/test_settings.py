from pathlib import Path

import pytest

from hipfire_cli.errors import UsageError
from hipfire_cli.settings import Settings


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("MTP_SAMPLED", "0", "mtp_sampled", False),
        ("MTP_NGRAM", "Off", "mtp_ngram", False),
        ("MTP_NGRAM", "AUTO", "mtp_ngram", True),
        ("MTP_AR_FLOOR", "no", "ar_floor", False),
        ("DRAFT_CONFIDENCE", "0", "draft_confidence", False),
        ("NGRAM_LONG_COPIES", "off", "long_copies", False),
        ("QWEN4_PENALTY_PREPASS", "FALSE", "penalty_prepass", False),
        ("GRAPHS", " 0 ", "graphs", False),
        ("GRAPHS", "", "graphs", True),
        ("DEBUG", "Yes", "debug", True),
        ("MTP_K", "15", "mtp_k", 15),
        ("SPECULATION", "ngram", "spec", "ngram"),
        ("MODEL", "My.gguf", "model", "My.gguf"),
        ("DEVICE", "HIP:1", "device", "hip:1"),
        ("NGRAM_MOD_N_MATCH", "12", "ngram_match", 12),
        ("NGRAM_MOD_N_MIN", "1", "ngram_min", 1),
        ("NGRAM_MOD_N_MAX", "15", "ngram_max", 15),
        ("STATE_QUANT", "Q8", "state_quant", "q8"),
        ("HOME", "/data", "home", Path("/data")),
    ],
)
def test_each_variable_sets_its_field_alone(name, text, field, value):
    assert Settings.from_environment({f"HIPFIRE_{name}": text}) == Settings(**{field: value})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("MTP_SAMPLED", "maybe"),
        ("MTP_K", "16"),
        ("NGRAM_MOD_N_MAX", "16"),
        ("MTP_K", "three"),
        ("SPECULATION", "eagle"),
        ("DEVICE", "cpu:1"),
        ("STATE_QUANT", "q4"),
        ("NGRAM_MOD_N_MATCH", "0"),
        ("NGRAM_MOD_N_MIN", "4"),
    ],
)
def test_a_bad_value_names_its_variable(name, text):
    with pytest.raises(UsageError, match=f"HIPFIRE_{name}"):
        Settings.from_environment({f"HIPFIRE_{name}": text})


def test_an_unknown_variable_gets_the_nearest_name():
    notes = []
    assert Settings.from_environment({"HIPFIRE_MTP_FLOOR": "0", "PATH": "/"}, note=notes.append) == Settings()
    [note] = notes
    assert "HIPFIRE_MTP_FLOOR" in note and "HIPFIRE_MTP_AR_FLOOR" in note
