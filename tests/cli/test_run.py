import codecs

import pytest

from hipfire_cli.kernel_files import CPU_FOLDER
from hipfire_cli.request.prompt_builder import PromptBuilder
from hipfire_cli.runtime import runner
from tests.support import gguf_edit
from tests.support.accuracy import TINY, TINY_SIDECAR

CLOSE = "Write close: Close the file."
GREEDY = ("run", "-t", "0", "--no-think")


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that reach the engine."""
    seen, real = [], PromptBuilder.build
    monkeypatch.setattr(
        PromptBuilder, "build", lambda self, text, options: seen.append(text) or real(self, text, options)
    )
    return seen


@pytest.mark.parametrize(
    ("typed", "lines", "flags", "goes_first"),
    [
        ("Sum up.", 200, [], False),
        ("Sum up.", 201, [], True),
        ("Sum up:", 201, [], False),
        ("def", 201, ["--raw"], False),
    ],
)
def test_a_long_input_goes_before_the_question(hipfire, typed, lines, flags, goes_first):
    piped, flags = ("x = 12345\n" * lines).strip(), [*flags, "-t", 0, "-n", 1, "--json", "--logprobs", 1]
    joined = f"{piped}\n\n{typed}" if goes_first else f"{typed}\n\n{piped}"
    outcome = hipfire("run", typed, *flags, stdin=piped.encode())
    assert outcome.json["logprobs"] == hipfire("run", joined, *flags).json["logprobs"]


def test_stdout_holds_the_answer_alone(hipfire, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    outcome = hipfire(*GREEDY, CLOSE)
    assert outcome.status == 0
    assert outcome.out == hipfire(*GREEDY, CLOSE, "--json").json["text"] + "\n"
    model, statistics = outcome.err.splitlines()
    assert model.startswith("flash-next:tiny on cpu") and "tok/s" in statistics
    assert "\x1b" not in outcome.out + outcome.err


def test_json_fields(hipfire):
    result = hipfire("run", CLOSE, "--seed", 3, "-n", 20, "--json").json
    assert " ".join(result) == (
        "text reasoning token_ids finish_reason prompt_tokens model device settings timings speculation"
        " cached_tokens expert_miss_rate expert_ram_miss_rate stop_string logprobs tool_calls"
    )
    assert " ".join(result["timings"]) == "load_s prefill_tok_s decode_tok_s queue_s prefill_s decode_s"
    assert " ".join(result["speculation"]) == (
        "mode windows drafted accepted acceptance_by_depth ngram_windows ar_windows mtp_retired cost_source"
    )
    assert result["settings"]["seed"] == 3 and result["speculation"]["cost_source"] == "generic"
    assert min(result["timings"].values()) > 0


def test_llama_cpp_spellings(hipfire):
    flags = (
        "-p",
        CLOSE,
        "--temp",
        0.5,
        "--n-predict",
        2,
        "--ctx-size",
        99,
        "--repeat-last-n",
        7,
        "--seed",
        -1,
    )
    settings = hipfire("run", *flags, "--json").json["settings"]
    names = ("temperature", "max_tokens", "context", "penalty_window", "seed")
    assert [settings[name] for name in names] == [0.5, 2, 99, 7, None]


def test_where_the_prompt_comes_from(hipfire, prompts, tmp_path):
    (file := tmp_path / "prompt.txt").write_text("file\n")
    for arguments in (
        [],
        ["typed"],
        ["typed", "--no-stdin"],
        ["-f", file],
        ["typed", "-f", file],
        ["-f", "-"],
        ["--raw"],
    ):
        assert hipfire("run", "-n", 1, *arguments, stdin=b"piped\n").status == 0
    assert prompts == ["piped", "typed\n\npiped", "typed", "file", "typed\n\nfile", "piped", "piped\n"]


def test_every_file_is_read_and_an_unread_input_gets_a_note(hipfire, prompts, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}\n")
    files = ("run", "-n", 1, "-f", tmp_path / "a", "-f", tmp_path / "b")
    outcomes = [hipfire(*files, *more, stdin=b"piped") for more in ([], ["-f", "-"], ["--no-stdin"])]
    assert prompts == ["a\n\nb", "a\n\nb\n\npiped", "a\n\nb"]
    assert ["Standard input is not read" in outcome.err for outcome in outcomes] == [True, False, False]


def test_windows_1252_and_cr_line_ends_give_the_same_prompt(hipfire, prompts, tmp_path):
    text = "-café\n+“déjà vu” for 5 €"
    (file := tmp_path / "prompt.txt").write_bytes(text.encode("cp1252"))
    assert "read as Windows-1252" in hipfire("run", "-n", 1, "-f", file).err
    for data in text.encode("cp1252"), text.replace("\n", "\r").encode():
        hipfire("run", "-n", 1, stdin=data)
    assert prompts == [text] * 3


def test_files_from_windows_give_the_same_prompt(hipfire, prompts, tmp_path):
    text = "naïve\r\n你好\r\n"
    for data in (text.encode(), codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        (tmp_path / "prompt.txt").write_bytes(data)
        hipfire("run", "-n", 1, "-f", tmp_path / "prompt.txt")
        hipfire("run", "-n", 1, stdin=data)
    assert prompts == ["naïve\n你好"] * 6


def test_thinking_that_uses_up_the_limit_is_explained_even_when_quiet(hipfire):
    loud, quiet = (hipfire("run", CLOSE, "-t", 0, "-n", 3, *flag) for flag in ([], ["-q"]))
    reasoning = hipfire("run", CLOSE, "-t", 0, "-n", 3, "--json").json["reasoning"]
    assert loud.out == quiet.out == "\n"
    assert reasoning and f"\n{reasoning}\n" in loud.err
    assert (
        quiet.err
        == "note: The answer is empty: thinking used up the limit of 3 tokens. Raise -n, or use --no-think.\n"
    )


@pytest.mark.parametrize(
    ("flags", "cause"), [(["-n", 4], "limit of 4 tokens"), (["-c", 30], "context of 30")]
)
def test_a_cut_reply_gets_a_warning(hipfire, flags, cause):
    assert cause in hipfire(*GREEDY, CLOSE, "-q", *flags).err


def test_trace_shows_each_window(hipfire):
    outcome = hipfire(*GREEDY, CLOSE, "--trace", "--fixed-depth", "--json", "-q")
    lines = outcome.err.splitlines()
    assert len(lines) == outcome.json["speculation"]["windows"]
    assert lines[0].startswith("mtp   kept 3/3") and 'ms  +"def" +" close"' in lines[0]


@pytest.fixture
def useless_head(tmp_path):
    return gguf_edit.rewrite(
        TINY_SIDECAR, tmp_path / "mtp.gguf", tensors={"blk.4.nextn.hc_head_norm.weight": lambda norm: -norm}
    )


def test_the_floor_switch(hipfire, useless_head):
    on, off = (
        hipfire(*GREEDY, CLOSE, "--draft", useless_head, "--json", MTP_AR_FLOOR=value) for value in "10"
    )
    assert on.json["speculation"]["mtp_retired"] and "mtp retired" in on.err
    assert not off.json["speculation"]["mtp_retired"]
    assert on.json["token_ids"] == off.json["token_ids"]


def test_the_sampled_switch(hipfire):
    on, off = (
        hipfire("run", CLOSE, "--seed", 1, "-n", 20, "--json", MTP_SAMPLED=value).json for value in "10"
    )
    assert on["speculation"]["drafted"] > 0 == off["speculation"]["drafted"]
    assert off["speculation"]["mode"] == "off"


def test_the_takeover_switch(hipfire):
    flags = (*GREEDY, CLOSE, "--ignore-eos", "--json")
    on, off = (hipfire(*flags, MTP_NGRAM=value, MTP_AR_FLOOR="0").json for value in ("auto", "0"))
    assert on["speculation"]["ngram_windows"] > 0 == off["speculation"]["ngram_windows"]
    assert on["token_ids"] == off["token_ids"]


def test_the_prepass_switch(hipfire, monkeypatch):
    whole_rows, real = [], runner.host_candidates
    monkeypatch.setattr(runner, "host_candidates", lambda *given: whole_rows.append(given) or real(*given))
    flags = ("run", CLOSE, "--no-think", "--seed", 4, "--fixed-depth", "--json")
    on = hipfire(*flags).json
    assert not whole_rows
    assert hipfire(*flags, QWEN4_PENALTY_PREPASS="0").json["token_ids"] == on["token_ids"]
    assert len(whole_rows) >= on["speculation"]["windows"]


def test_flags_beat_the_environment_and_unknown_names_are_noted(hipfire):
    variables = {"SPECULATION": "off", "MTP_K": "5", "MTPK": "1"}
    outcome = hipfire(*GREEDY, CLOSE, "--json", "-q", **variables)
    assert outcome.json["speculation"]["mode"] == "off"
    assert "HIPFIRE_MTPK is not a setting" in outcome.err and "HIPFIRE_MTP_K" in outcome.err
    result = hipfire(*GREEDY, CLOSE, "--json", "--spec", "mtp", **variables).json
    assert (result["speculation"]["mode"], result["settings"]["mtp_k"]) == ("mtp", 5)


@pytest.mark.parametrize(
    ("arguments", "status", "code", "cause"),
    [
        (["-m", "absent.gguf"], 2, "usage_error", "no prompt"),
        (["x", "-t", 8], 2, "usage_error", "--threads"),
        (["x", "-t", "nan"], 2, "usage_error", "--temperature"),
        (["x", "-t", "warm"], 2, "usage_error", "--temperature"),
        (["x", "--top-p", 1.5], 2, "usage_error", "--top-p"),
        (["x", "--repeat-penalty", 0], 2, "usage_error", "--repeat-penalty"),
        (["x", "--mtp-k", 16], 2, "usage_error", "1 to 15"),
        (["x", "-n", 0], 2, "usage_error", "--max-tokens"),
        (["x", "--threads", 0], 2, "usage_error", "--threads"),
        (["x", "--stop", ""], 2, "usage_error", "--stop"),
        (["x", "--raw", "--system", "y"], 2, "usage_error", "--raw"),
        (["x", "--spec", "eagle"], 2, "usage_error", "eagle"),
        (["x", "--spec", "model"], 2, "usage_error", "--draft"),
        (["x", "--spec", "model", "--draft", TINY_SIDECAR], 2, "usage_error", "sidecar"),
        (["x", "--frobnicate"], 2, "usage_error", "--frobnicate"),
        (["x", "-p", "y"], 2, "usage_error", "twice"),
        (["caf\udce9"], 2, "usage_error", "Unicode"),
        (["smollm2:135m"], 2, "usage_error", "hipfire run -m smollm2:135m"),
        ([TINY], 2, "usage_error", "hipfire run -m"),
        (["x", "--device", "tpu"], 2, "usage_error", "tpu"),
        (["x y z", "-c", 8], 2, "context_length_exceeded", "context holds 8"),
        (["x", "--device", "hip:999"], 1, "device_error", "hip"),
        (["x", "-m", "absent.gguf"], 1, "model_error", "absent.gguf"),
        (["x", "-m", __file__], 1, "model_error", "GGUF"),
        (["x", "-m", TINY_SIDECAR], 1, "model_error", "sidecar"),
        (["-f", "absent.txt"], 1, "io_error", "absent.txt"),
        (["-f", TINY], 2, "usage_error", "text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_are_short_and_name_the_cause(hipfire, arguments, status, code, cause):
    outcome = hipfire("run", "--json", "-q", *arguments)
    error = outcome.json["error"]
    assert (outcome.status, error["code"]) == (status, code)
    assert cause.lower() in error["message"].lower()
    assert outcome.err == f"error: {error['message']}\n"


def test_a_truncated_model_is_named(hipfire, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(TINY.read_bytes()[:3_000_000])
    outcome = hipfire("run", "x", "-m", cut)
    assert (outcome.status, outcome.out) == (1, "")
    assert "cut.gguf" in outcome.err and "truncated" in outcome.err


def test_a_traceback_needs_debug(hipfire):
    plain, debugged = (hipfire("run", "x", MTP_K="16", DEBUG=value) for value in "01")
    assert plain.status == debugged.status == 2 and "HIPFIRE_MTP_K" in plain.err
    assert "Traceback" in debugged.err and "Traceback" not in plain.err


def test_version_names_the_kernel_targets(hipfire):
    outcome = hipfire("--version")
    assert outcome.status == 0 and outcome.out.startswith("hipfire ") and CPU_FOLDER in outcome.out


def test_an_unsupported_architecture_is_named_before_its_tokenizer(hipfire, tmp_path):
    changes = {"general.architecture": "gemma3", "tokenizer.ggml.model": "llama"}
    outcome = hipfire("run", "x", "-m", gguf_edit.rewrite(TINY, tmp_path / "other.gguf", changes))
    assert outcome.status == 1 and "architecture 'gemma3' is not supported" in outcome.err
