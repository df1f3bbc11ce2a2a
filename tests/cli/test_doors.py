"""One table of request options, through every door: each gives the same prompt, options and reply."""

import json
from dataclasses import replace

import pytest

from hipfire_cli.engine import Options
from hipfire_cli.engine.job import Job
from hipfire_cli.errors import UsageError
from hipfire_cli.request.options import DECLARED, FLAGS, SPELLINGS
from tests.support import gguf_edit
from tests.support.accuracy import TINY
from tests.support.engines import CLOSE
from tests.support.picture_files import PICTURE, PICTURE_URL, pictures_asked_for
from tests.support.scripted_model import write_phrase_model
from tests.support.servers import CHAT, COMPLETIONS, serving, user

USUAL = {"max_tokens": 12, "seed": 1}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("pwd", "ls")]
BEGUN = [*user(CLOSE), {"role": "assistant", "content": "def close"}]

# For each option: a value, and a bad one.
TABLE = {
    "cache_salt": ("a", 1),
    "images": ([PICTURE_URL], [1]),
    "system": ("Be brief.", 1),
    "raw": (True, 1),
    "think": (False, 0),
    "reasoning_effort": ("low", 1),
    "reasoning_budget": (2, -9),
    "temperature": (1.5, 3),
    "top_k": (2, 1.5),
    "top_p": (0.5, 2),
    "min_p": (0.5, 2),
    "seed": (7, 1.5),
    "repeat_penalty": (1.5, 0),
    "presence_penalty": (2.0, 101),
    "frequency_penalty": (2.0, 101),
    "penalty_window": (4, -5),
    "json_schema": ({"type": "integer"}, [1]),
    "grammar": ('start: "ab"', 1),
    "regex": ("[ab]{3}", 1),
    "logit_bias": ({"77": 100}, {"77": 101}),
    "spec": ("off", "eagle"),
    "mtp_k": (5, 16),
    "fixed_depth": (True, 1),
    "max_tokens": (3, 0),
    "stop": (["e"], [1]),
    "ignore_eos": (True, 1),
    "logprobs": (2, 65),
    "reuse_prefix": (True, 1),
    "tools": (TOOLS, {}),
    "tool_choice": (TOOLS[1], "any"),
    "parallel_tool_calls": (False, 0),
    "chat_template_kwargs": ({"mood": "!"}, 1),
    "continue_final_message": (True, 1),
    "add_special_tokens": (False, 0),
}
NEEDS = {
    "tool_choice": {"tools": TOOLS},
    "parallel_tool_calls": {"tools": TOOLS},
    "reasoning_effort": {"think": True},
}
OTHER_APIS = {"/v1/messages": "messages", "/v1/responses": "input"}
# Those APIs have forms of their own for these.
THEIR_OWN = ("raw", "tools", "tool_choice", "parallel_tool_calls", "continue_final_message")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It adds a start token and shows a variable, so that every option has an effect."""
    template = gguf_edit.read(TINY)[0]["tokenizer.chat_template"]
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": "{{ mood }}" + template}
    return gguf_edit.rewrite(TINY, tmp_path_factory.mktemp("doors") / "model.gguf", keys)


@pytest.fixture(scope="module")
def served(open_engine, model):
    with serving(open_engine(model, context=512), defaults=Options()) as server:
        yield server


@pytest.fixture
def ran(monkeypatch):
    """Takes the last job that ended, as what it read, its options and what it wrote."""
    jobs, real = [], Job.end
    monkeypatch.setattr(Job, "end", lambda job, *given, **more: jobs.append(job) or real(job, *given, **more))

    def take():
        job = jobs.pop()
        jobs.clear()
        return job.prompt, job.request.options, job.reply.token_ids

    return take


def as_flags(name, value):
    flag = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return [flag if value else f"--no-{name}"]
    if name in ("stop", "logit_bias"):
        return [flag, *(f"{item}={value[item]}" if name == "logit_bias" else item for item in value)]
    return [flag, value if isinstance(value, str) else json.dumps(value)]


def content_for(name):
    return {"prompt": CLOSE} if name == "raw" else {"messages": BEGUN if "continue" in name else user(CLOSE)}


def test_the_table_has_every_option():
    assert TABLE.keys() == DECLARED.keys()


def test_pictures_reach_the_prompt_through_every_door(hipfire, served, monkeypatch, tmp_path):
    asked, fields = pictures_asked_for(monkeypatch), USUAL | {"images": TABLE["images"][0]}
    for path, key in {CHAT: "messages", **OTHER_APIS}.items():
        assert served.ask(path, {key: user("a"), **fields})[0] == 200
        assert asked.pop() == [PICTURE_URL]
    assert hipfire("run", "--batch", "-", stdin=json.dumps({"prompt": "a", **fields}).encode()).status == 0
    assert asked.pop() == [PICTURE_URL]
    (file := tmp_path / "a.png").write_bytes(PICTURE)
    for command in "run", "chat":
        assert hipfire(command, "-n", 1, "--image", file, stdin=b"a\n").status == 0
        assert asked.pop() == [PICTURE]


@pytest.mark.parametrize("name", [name for name in TABLE if name != "images"])  # The model has no tower.
def test_an_option_does_the_same_at_every_door(hipfire, open_engine, model, served, ran, monkeypatch, name):
    value, content, engine = TABLE[name][0], content_for(name), open_engine(model, context=511)
    monkeypatch.setattr("hipfire_cli.cli.flags.open_engine", lambda *_: engine)  # Loading is most of a call.
    monkeypatch.setattr(engine, "close", lambda: None)
    others = USUAL | NEEDS.get(name, {})
    others.pop(name, None)
    engine.generate(*content.values(), Options(**others, **{name: value})).result()
    expected = ran()
    if name not in ("raw", "continue_final_message"):
        engine.generate(*content.values(), Options(**USUAL | others)).result()
        assert ran() != expected

    for spelling in SPELLINGS[name]:
        outer, _, inner = spelling.partition(".")
        fields = content | others | {outer: {inner: value} if inner else value}
        assert served.ask(COMPLETIONS if name == "raw" else CHAT, fields)[0] == 200
        prompt, options, ids = by_server = ran()
        assert (
            prompt,
            replace(options, chat_template_kwargs=expected[1].chat_template_kwargs),
            ids,
        ) == expected
        assert hipfire("run", "--batch", "-", stdin=json.dumps(fields).encode()).status == 0
        assert ran() == by_server

    for path, key in OTHER_APIS.items() if name not in THEIR_OWN else ():
        assert served.ask(path, {key: content["messages"], **others, name: value})[0] == 200
        assert ran()[::2] == expected[::2]

    if name in FLAGS:
        flags = [word for pair in others.items() for word in as_flags(*pair)]
        assert hipfire("run", CLOSE, "--json", *flags, *as_flags(name, value)).status == 0
        assert ran() == expected
    if name in FLAGS and name != "raw":
        spelt = value if isinstance(value, str) else json.dumps(value)
        assert hipfire("chat", *flags, stdin=f"/set {name} {spelt}\n{CLOSE}\n".encode()).status == 0
        prompt, options, ids = ran()
        assert (prompt, replace(options, reuse_prefix=False), ids) == expected


def test_a_bad_value_is_refused_by_name_at_every_door(hipfire, model, served):
    bodies = {name: {"messages": user("a"), name: bad} for name, (_, bad) in TABLE.items()}
    lines = hipfire(
        "run", "--batch", "-", "-m", model, stdin="\n".join(map(json.dumps, bodies.values())).encode()
    ).out
    for (name, body), line in zip(bodies.items(), lines.splitlines(), strict=True):
        status, answer = served.ask(CHAT, body)
        assert (status, answer["error"]["param"]) == (400, name)
        assert answer["error"]["message"] == json.loads(line)["error"]["message"]
        with pytest.raises(UsageError, match=name.replace("_", "-")):
            Options(**{name: body[name]})


@pytest.mark.parametrize(
    ("field", "complaint"),
    [
        ({"temprature": 0}, "Did you mean temperature?"),
        ({"format": "json"}, "format is not supported"),
        ({"options": {"num_predict": 2}}, "options is not supported"),
        ({"raw": True}, "raw needs a prompt"),
    ],
)
def test_what_cannot_be_done_is_refused_at_every_door(hipfire, served, field, complaint):
    body = {"messages": user("a"), **field}
    assert (
        complaint in hipfire("run", "--batch", "-", stdin=json.dumps(body).encode()).json["error"]["message"]
    )
    for path, key in {CHAT: "messages", **OTHER_APIS}.items():
        status, answer = served.ask(path, {key: user("a"), **field})
        assert status == 400 and complaint in answer["error"]["message"]


def test_calls_come_back_alike_through_every_door(hipfire, open_engine, tmp_path):
    phrases = ["Looking.\n", '<tool_call>\n{"name": "ls", "argu', 'ments": {"path": "é"}}\n</tool_call>']
    engine = open_engine(path := write_phrase_model(tmp_path / "model.gguf", phrases))
    fields = {"tools": TOOLS, "temperature": 0}
    generation = engine.generate("Go.", Options(**fields))
    assert "".join(piece.text for piece in generation) == "Looking."
    result = generation.result()
    line = hipfire(
        "run", "--batch", "-", "-m", path, stdin=json.dumps(fields | {"prompt": "Go."}).encode()
    ).json
    with serving(engine) as server:
        (choice,) = server.ask(CHAT, fields | {"messages": user("Go.")})[1]["choices"]
    for text, reason, (call,) in [
        (result.text, result.finish_reason, result.tool_calls),
        (line["text"], line["finish_reason"], line["tool_calls"]),
        (choice["message"]["content"], choice["finish_reason"], choice["message"]["tool_calls"]),
    ]:
        assert (text, reason) == ("Looking.", "tool_calls") and call.pop("id").startswith("call_")
        assert call == {"type": "function", "function": {"name": "ls", "arguments": '{"path": "é"}'}}
