"""A user's own files: chat templates, model cards, MTP heads and saved text."""

import shutil

import pytest

from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.random_models import sidecar_path, write_flash_next
from tests.support.systems import is_private

ASK = ("run", "a", "-n", 1, "--json")


@pytest.fixture
def card(tmp_path):
    (folder := tmp_path / "home/cards").mkdir(parents=True)
    shutil.copy(TINY, tmp_path / "home/mine.gguf")
    return lambda text, name="mine": (folder / f"{name}.toml").write_text(text, "utf-8-sig", newline="\r\n")


def test_a_template_file_replaces_the_model_s(hipfire, tmp_path):
    (file := tmp_path / "t.jinja").write_text(
        "<|im_start|>\n{{ messages[0].content }}\n", "utf-16", newline="\r\n"
    )
    assert hipfire(*ASK, "--chat-template-file", file).json["prompt_tokens"] == 3
    assert hipfire(*ASK, CHAT_TEMPLATE_FILE=str(file)).json["prompt_tokens"] == 3


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "No such file"), ("", "not a Jinja"), ("{% if %}", "Expected an expression")]
)
def test_a_bad_template_file_is_named(hipfire, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t.jinja").write_text(text)
    assert cause in hipfire(*ASK, "--chat-template-file", tmp_path / "t.jinja").json["error"]["message"]


def test_a_card_names_a_file_and_gives_it_defaults(hipfire, card, tmp_path):
    card('max_tokens = 2\n[source]\nfile = "../mine.gguf"\n[sampling]\ntemperature = 0.25\n')
    for model in "mine", tmp_path / "home/mine.gguf":
        result = hipfire("run", "a", "--no-think", "--json", "-m", model).json
        assert (result["settings"]["temperature"], len(result["token_ids"])) == (0.25, 2)
    assert "mine" in hipfire("list").out and hipfire("rm", "mine").status == 1
    assert (tmp_path / "home/mine.gguf").exists()


def test_a_card_holds_load_flags_which_a_flag_or_a_variable_beats(hipfire, card, tmp_path):
    (tmp_path / "home/t.jinja").write_text("{{ messages[0].content }}")
    card(
        'context = 64\ncache_type_k = "q8_0"\nchat_template_file = "../t.jinja"\n'
        '[source]\nfile = "../mine.gguf"'
    )
    own, changed = (
        hipfire(*ASK, "-m", "mine").json,
        hipfire(*ASK, "-m", "mine", "-c", 32, CACHE_TYPE_K="f16").json,
    )
    assert (own["settings"]["context"], own["settings"]["cache_type_k"], own["prompt_tokens"]) == (
        64,
        "q8_0",
        1,
    )
    assert (changed["settings"]["context"], changed["settings"]["cache_type_k"]) == (32, "f16")


def test_a_card_with_a_built_in_one_s_name_changes_only_what_it_gives(hipfire, card):
    card('name = "flash-next:tiny"\n[sampling]\ntop_k = 3\n')
    settings = hipfire("run", "a", "--no-think", "--stop", " ", "--json").json["settings"]
    assert (settings["top_k"], settings["max_tokens"]) == (3, 256)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name = ", "not a card"),
        ("", "needs a file or a repository"),
        ('like = "nothing"', "not a built-in card"),
        ('like = "flash-next:tiny"\ntemperature = 1', "temperature is not a field"),
        ('like = "flash-next:tiny"\nmax_tokens = 0', "max_tokens"),
        ('like = "flash-next:tiny"\ncontext = "long"', "context must be a whole number"),
        ('like = "flash-next:tiny"\n[sampling]\ntemp = 1', "temp is not a sampling setting"),
        ('like = "flash-next:tiny"\n[sampling]\ntop_p = 95', "top_p"),
        ('like = "flash-next:tiny"\n[sampling]\ntop_k = 0.5', "top_k"),
        ('[source]\nrepository = "../a"', "owner/repo"),
    ],
)
def test_a_bad_card_is_named_with_its_fault(hipfire, card, text, cause):
    card(text)
    message = hipfire(*ASK, "-m", "mine").json["error"]["message"]
    assert "mine.toml" in message and cause in message


@pytest.mark.parametrize(
    "text",
    [
        "temperature = 0.2",
        "name = ",
        "a = " + "[" * 5000,
        '[source]\nfile = "a\\u0000b"',
        f'[source]\nfile = "{"a" * 300}"',
        'like = "flash-next:tiny"\n[sampling]\ntemp = 1',
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_card_fails_only_its_own_model(hipfire, card, text):
    card(text)
    card('like = "flash-next:tiny"', "sound")
    for model in "flash-next:tiny", "sound", TINY:
        assert hipfire(*ASK, "-m", model).status == hipfire("show", model).status == 0
    rows = {row["name"]: row for row in hipfire("list", "--all", "--json").json["models"]}
    assert rows["mine"]["state"] == "unusable" and rows["mine"]["problem"] and not rows["sound"]["problem"]
    assert "is not downloaded" in hipfire("rm", "owner/absent").err
    assert hipfire(*ASK, "-m", "mine").status == 1


def test_a_bad_card_is_never_passed_over_for_another_of_its_name(hipfire, card):
    card('name = "flash-next:tiny"\ntemperature = 0.2')
    card('name = "smollm2:135m"\ntemperature = 0.2', "other")
    for file in "twin", "twin2":
        card('name = "twin"\nlike = "flash-next:tiny"', file)
    assert "mine.toml" in hipfire(*ASK).err and "named twin too" in hipfire(*ASK, "-m", "twin").err
    assert "other.toml" in hipfire("show", "smollm2:135m:Q8_0").err
    assert hipfire(*ASK, "-m", TINY).status == 0


def test_a_card_s_name_may_come_first_like_a_built_in_one(hipfire, card):
    card('like = "flash-next:tiny"')
    assert hipfire("run", "mine", "-n", 1, "--json", stdin=b"hi").json["model"] == "mine"


@pytest.mark.parametrize("head", ["sidecar", "inside"])
def test_a_head_that_does_not_load_is_left_out_unless_it_was_asked_for(hipfire, card, tmp_path, head):
    model = write_flash_next(tmp_path / "m.gguf", head=head)
    holder = model if head == "inside" else sidecar_path(model)
    (norm,) = (name for name in gguf_edit.read(holder)[1] if "enorm" in name)
    gguf_edit.rewrite(holder, holder, {}, {norm: None})
    ask = "run", "-m", model, "-c", 64, "-n", 4, "-t", 0, "--raw", "--json", "abc"
    outcome = hipfire(*ask)
    assert outcome.json["token_ids"] == hipfire(*ask, "--spec", "off").json["token_ids"]
    assert holder.name in outcome.err and norm in hipfire(*ask, "--spec", "mtp").json["error"]["message"]
    shown = hipfire("show", model, "-c", 64, "--json").json
    assert (shown["head"], shown["problem"]) == (None, None)
    card(f'[source]\nfile = "{model.as_posix()}"')
    assert not any(row["problem"] for row in hipfire("list", "--json").json["models"])


def test_files_of_a_user_s_text_are_private(hipfire, tmp_path):
    hipfire("chat", "-n", 1, stdin=f"hi\n/save {tmp_path}/chat.md\n".encode())
    hipfire("score", "--logits", tmp_path / "logits.npy", stdin=b"def close(self):")
    assert is_private(tmp_path / "chat.md") and is_private(tmp_path / "logits.npy")
