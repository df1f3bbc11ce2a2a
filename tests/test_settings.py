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
        ("QWEN4_PENALTY_PREPASS", "FALSE", "penalty_prepass", False),
        ("GRAPHS", " 0 ", "graphs", False),
        ("GRAPHS", "", "graphs", True),
        ("DEBUG", "Yes", "debug", True),
        ("MTP_K", "15", "mtp_k", 15),
        ("SPECULATION", "ngram", "spec", "ngram"),
        ("MODEL", "My.gguf", "model", "My.gguf"),
        ("DEVICE", "HIP:1", "device", "hip:1"),
        ("NGRAM_MOD_N_MATCH", "12", "ngram_match", 12),
        ("NGRAM_MOD_N_MIN", "9", "ngram_min", 9),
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
        ("NGRAM_MOD_N_MIN", "16"),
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


def test_the_fewest_drafts_cannot_be_above_the_most():
    with pytest.raises(UsageError, match=r"N_MIN \(5\) is above"):
        Settings.from_environment({"HIPFIRE_NGRAM_MOD_N_MIN": "5", "HIPFIRE_NGRAM_MOD_N_MAX": "4"})


def test_a_flag_beats_a_variable_which_beats_a_card_even_with_a_default_value():
    card = {"context": 64, "cache_type_k": "q8_0", "cache_type_v": "q8_0", "threads": 3}
    config = Settings.from_environment({"HIPFIRE_CACHE_TYPE_K": "f16", "HIPFIRE_DEVICE": "cuda"})
    config = config.with_flags(device="cpu", context=32).with_defaults(card)
    assert config == Settings(device="cpu", context=32, cache_type_v="q8_0", threads=3)


def test_the_key_is_in_no_repr():
    assert "secret" not in repr(Settings(api_key="secret"))
