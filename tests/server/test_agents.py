"""What agents send, through each of the three APIs, streamed and not."""

import json
import re
import threading

import pytest

from tests.support.markups import MARKUPS, write_speaking_model
from tests.support.servers import CHAT, PATIENCE_S, serving, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
every_api = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

NOTE = {"type": "object", "properties": {"text": {"type": "string"}, "limit": {"type": "integer"}}}
XML = ["<tool_call>", "\n<function=note>\n", "<parameter=limit>\n3\n</parameter>\n"]
XML += ["<parameter=text>\nmilk\n</parameter>\n</function>\n", "</tool_call>"]
BOTH = [("note", {"limit": 3, "text": "milk"})]
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}


@pytest.fixture(scope="module")
def served(open_engine, tmp_path_factory):
    model = write_speaking_model(tmp_path_factory.mktemp("xml") / "model.gguf", MARKUPS["qwen xml"], XML)
    with serving(open_engine(model, context=2048), keep_alive_s=0.01) as served:
        served.engine = open_engine(model, context=2048)
        yield served


def parts(path, *texts):
    return [{"type": "input_text" if path == RESPONSES else "text", "text": text} for text in texts]


def calls(path, *ids):
    if path == CHAT:
        made = [
            {"id": id_, "type": "function", "function": {"name": "note", "arguments": "{}"}} for id_ in ids
        ]
        return [{"role": "assistant", "content": None, "tool_calls": made}]
    if path == MESSAGES:
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": id_, "name": "note", "input": {}} for id_ in ids],
            }
        ]
    return [{"type": "function_call", "call_id": id_, "name": "note", "arguments": "{}"} for id_ in ids]


def results(path, **by_id):
    if path == CHAT:
        return [{"role": "tool", "tool_call_id": id_, "content": said} for id_, said in by_id.items()]
    if path == MESSAGES:
        return user(
            [{"type": "tool_result", "tool_use_id": id_, "content": said} for id_, said in by_id.items()]
        )
    return [{"type": "function_call_output", "call_id": id_, "output": said} for id_, said in by_id.items()]


def body(path, messages, schema=NOTE, *, required=False, **more):
    tool = {
        CHAT: {"type": "function", "function": {"name": "note", "parameters": schema}},
        MESSAGES: {"name": "note", "input_schema": schema},
        RESPONSES: {"type": "function", "name": "note", "parameters": schema},
    }[path]
    choice = {"tool_choice": {"type": "any"} if path == MESSAGES else "required"} if required else {}
    sent = {"input" if path == RESPONSES else "messages": messages, "tools": [tool], "temperature": 0}
    return sent | {"max_tokens": 60} | choice | more


def events(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def reply(served, path, sent, stream=False):
    """The reasoning, the text and the calls, in the same form from every API."""
    response = served.send(path, sent | {"stream": stream}).getresponse()
    assert response.status == 200, response.read()
    found = list(events(response)) if stream else [json.load(response)]
    thought, text, made = "", "", []
    if path == CHAT:
        for said in (each["choices"][0]["delta" if stream else "message"] for each in found):
            thought, text = thought + said.get("reasoning_content", ""), text + (said.get("content") or "")
            for function in (call["function"] for call in said.get("tool_calls", ())):
                made += [[function["name"], ""]] if "name" in function else []
                made[-1][1] += function["arguments"]
    elif path == MESSAGES:
        for block in (
            [each.get("content_block") or each.get("delta", {}) for each in found]
            if stream
            else found[0]["content"]
        ):
            thought, text = thought + block.get("thinking", ""), text + block.get("text", "")
            made += [[block["name"], "" if stream else json.dumps(block["input"])]] if "name" in block else []
            if "partial_json" in block:
                made[-1][1] += block["partial_json"]
    else:
        for item in found[-1].get("response", found[-1])["output"]:
            said = "".join(part["text"] for part in item.get("content", ()))
            thought, text = (thought + said, text) if item["type"] == "reasoning" else (thought, text + said)
            if item["type"] == "function_call":
                made.append(
                    [".".join(filter(None, [item.get("namespace"), item["name"]])), item["arguments"]]
                )
    return thought, text, [(name, json.loads(arguments)) for name, arguments in made]


def prompt(served, path, sent, stream=False):
    reply(served, path, sent, stream)
    return served.requests[-1].prompt.text


@every_api
@both_ways
def test_results_answer_their_own_calls_and_an_image_in_one_is_replaced(served, path, stream):
    history = [
        *user("Go."),
        *calls(path, "a", "b"),
        *results(path, b=[*parts(path, "two"), IMAGES[path]], a="one"),
    ]
    text = prompt(served, path, body(path, history), stream)
    assert "tool\none<|im_end|>\n<|im_start|>tool\ntwo\n\n[The tool's image was left out" in text
    assert served.ask(path, body(path, user([IMAGES[path]])))[0] == 400


@every_api
def test_parts_stay_apart_and_a_later_system_message_has_its_place(served, path):
    history = [*user(parts(path, "a", "b")), {"role": "system", "content": "Use French."}]
    assert "user\na\n\nb<|im_end|>\n<|im_start|>user\nUse French.<|im_end|>" in prompt(
        served, path, body(path, history)
    )


@every_api
@pytest.mark.parametrize("joint", [None, "\n", " "])
def test_claude_code_s_billing_line_is_left_out(served, path, joint):
    prompts = []
    for number in 11111, 22222:
        texts = f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number};", "Be brief. " * 100
        first = {"role": "system", "content": joint.join(texts) if joint else parts(path, *texts)}
        sent = (
            body(path, user("Hi"), system=first["content"])
            if path == MESSAGES
            else body(path, [first, *user("Hi")])
        )
        prompts.append(prompt(served, path, sent))
    assert prompts[0] == prompts[1] and "system\nBe brief." in prompts[0]


def system(content, **more):
    return [{"role": "system", "content": content, **more}]


def test_claude_code_s_turns_each_reuse_the_one_before(served):
    def marked(text):
        return [parts(MESSAGES, text)[0] | {"cache_control": {"type": "ephemeral"}}]

    fields = {
        "system": marked("Be brief."),
        "metadata": {"user_id": json.dumps({"device_id": "d", "session_id": "s"})},
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    }
    # It marks only its last message for the cache, and sends that as a string from then on.
    first = [*user("Go."), *system(marked("On Linux."), output_config={"effort": "medium"})]
    before = served.ask("/v1/messages?beta=true", body(MESSAGES, first, **fields))[1]
    history = [*user("Go."), *system("On Linux.", output_config={"effort": "medium"})]
    history += [{"role": "assistant", "content": before["content"]}]
    history += results(MESSAGES, **{before["content"][0]["id"]: "Saved."})
    after = served.ask("/v1/messages?beta=true", body(MESSAGES, history, **fields))[1]
    read = before["usage"]["input_tokens"] + before["usage"]["cache_read_input_tokens"]
    assert after["usage"]["cache_read_input_tokens"] >= read - 1
    assert not [line for line in served.log if "context_management" in line or "clear_thinking" in line]


def test_a_context_edit_that_is_not_made_is_noted(served):
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    reply(served, MESSAGES, body(MESSAGES, user("Go."), context_management=edits))
    assert any("context edit 'clear_tool_uses_20250919'" in line for line in served.log)


@pytest.mark.parametrize("content", [{"content": []}, {"content": ""}, {}])
def test_a_system_message_that_only_sets_the_effort_is_no_turn(served, content):
    plain = prompt(served, MESSAGES, body(MESSAGES, user("Go.")))
    changes = [{"role": "system", "output_config": {"effort": each}} | content for each in ("xhigh", "low")]
    sent = body(MESSAGES, [*user("Go."), *changes], output_config={"effort": "medium"})
    assert prompt(served, MESSAGES, sent) == plain
    assert served.requests[-1].options.reasoning_effort == "low"


@pytest.mark.parametrize("clear_at", ["next_user_message", "never", None])
def test_a_system_message_may_last_for_one_turn(served, clear_at):
    history = [*user("Go."), *system("Hurry.", clear_at=clear_at)]
    assert "Hurry." in prompt(served, MESSAGES, body(MESSAGES, history))
    history += [*calls(MESSAGES, "a"), *results(MESSAGES, a="ok")]
    assert ("Hurry." in prompt(served, MESSAGES, body(MESSAGES, history))) == (
        clear_at != "next_user_message"
    )


def test_refusals_have_the_words_that_claude_code_recovers_by(served):
    status, refusal = served.ask(MESSAGES, body(MESSAGES, user([IMAGES[MESSAGES]])))
    assert status == 400 and "Could not process image" in refusal["error"]["message"]

    sent = body(MESSAGES, user("!" * 3000))
    status, refusal = served.ask(MESSAGES, sent)
    counts = re.search(r"prompt is too long: (\d+) tokens > (\d+) maximum", refusal["error"]["message"])
    tokens = served.ask(f"{MESSAGES}/count_tokens", sent)[1]["input_tokens"]
    assert (status, *map(int, counts.groups())) == (400, tokens, served.engine.context - 1)


@both_ways
def test_tools_that_a_conversation_adds_are_shown(served, stream):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    history = [*user("Go."), change("addition", type="tool_reference", name="note")]
    history += [
        change(
            "addition", type="tool_definition", definition={"name": "mail", "input_schema": {"title": "M"}}
        )
    ]
    history += [
        *calls(MESSAGES, "a"),
        *results(MESSAGES, a=[{"type": "tool_reference", "tool_name": "note"}]),
    ]
    sent = body(MESSAGES, history)
    sent["tools"] = [
        sent["tools"][0] | {"defer_loading": True},
        {"type": "tool_search_tool_regex_20251119", "name": "s"},
    ]
    text = prompt(served, MESSAGES, sent, stream)
    assert (
        json.dumps(NOTE) in text
        and '{"title": "M"}' in text
        and text.count("The tool note is now available") == 2
    )
    history.append(change("removal", type="tool_reference", name="mail"))
    assert '{"title": "M"}' not in prompt(served, MESSAGES, sent, stream)

    added = {
        "type": "additional_tools",
        "tools": [{"type": "function", "name": "mail", "description": "Sends."}],
    }
    assert "Sends." in prompt(served, RESPONSES, body(RESPONSES, [*user("Go."), added]), stream)


def test_a_document_of_text_and_a_search_s_result_are_read(served):
    document = {"type": "document", "title": "Plan", "source": {"type": "text", "data": "Rest."}}
    found = {"type": "search_result", "source": "a.md", "title": "A", "content": parts(MESSAGES, "Found.")}
    text = prompt(
        served,
        MESSAGES,
        body(MESSAGES, [*user([document]), *calls(MESSAGES, "a"), *results(MESSAGES, a=[found])]),
    )
    assert "Plan\n\nRest." in text and "A\n\na.md\n\nFound." in text


@both_ways
def test_tools_of_one_name_in_two_namespaces_stay_apart(served, stream):
    find = {"type": "function", "name": "find", "parameters": {"additionalProperties": False}}
    tools = [
        {"type": "namespace", "name": name, "description": f"All {name}.", "tools": [find]}
        for name in ("mail", "disk")
    ]
    for namespace in "mail", "disk":
        earlier = calls(RESPONSES, "a")[0] | {"name": "find", "namespace": namespace}
        sent = body(RESPONSES, [*user("Go."), earlier, *results(RESPONSES, a="ok")], tools=tools)
        sent |= {"tool_choice": {"type": "function", "name": "find", "namespace": namespace}}
        assert reply(served, RESPONSES, sent, stream)[2] == [(f"{namespace}.find", {})]
        text = served.requests[-1].prompt.text
        assert f"<function={namespace}__find>" in text and "All mail." in text and "All disk." in text
    tools[0]["tools"] = [{"type": "function", "name": "note", "parameters": NOTE}]
    assert reply(served, RESPONSES, body(RESPONSES, user("Go."), tools=tools), stream)[2] == [
        ("mail.note", BOTH[0][1])
    ]


@pytest.mark.parametrize(("path", "kind"), [(MESSAGES, "ping"), (RESPONSES, "response.in_progress")])
def test_a_stream_that_waits_gets_real_events(served, monkeypatch, path, kind):
    runner, gate = served.engine.loaded.runner, threading.Event()
    real = runner._run
    monkeypatch.setattr(runner, "_run", lambda *given, **more: gate.wait(PATIENCE_S) and real(*given, **more))
    stream = events(served.send(path, body(path, user("Go."), stream=True)).getresponse())
    try:
        assert [next(stream)["type"] for _ in range(5)][2:] == [kind] * 3
    finally:
        gate.set()
    assert list(stream)[-1]["type"] in ("message_stop", "response.completed")


@every_api
@both_ways
@pytest.mark.parametrize("required", [False, True])
def test_a_call_s_arguments_come_in_any_order_with_their_types(served, path, stream, required):
    assert reply(served, path, body(path, user("Go."), required=required), stream) == ("", "", BOTH)
    either = {"oneOf": [{"properties": {"limit": {"type": "string"}}}, {"required": ["other"]}]}
    made = reply(served, path, body(path, user("Go."), either, required=required), stream)[2]
    assert made == [("note", {"limit": "3", "text": "milk"})]


@pytest.mark.parametrize(
    ("form", "phrases", "expected"),
    [
        ("gemma", ["Done.", "<channel|>"], ("", "Done.", [])),
        ("gemma", ["<|tool_call>", "call:note(limit=3, text='milk')", "<tool_call|>"], ("", "", BOTH)),
        ("mistral", ["[THINK]", "Hm.", "[/THINK]", "Yes."], ("Hm.", "Yes.", [])),
        ("mistral", ["[TOOL_CALLS]", "note", "[ARGS]", '{"limit": 3, "text": "milk"}'], ("", "", BOTH)),
        (
            "granite",
            ["<|tool_call|>", '[{"name": "note", "arguments": {"limit": 3, "text": "milk"}}]'],
            ("", "", BOTH),
        ),
        (
            "qwen xml",
            ["<tool_call>\n<function=note>\n<parameter=limit>\n\n</parameter>\n</function>"],
            ("", "", [("note", {})]),
        ),
    ],
)
def test_each_family_s_markup_is_read(open_engine, tmp_path, form, phrases, expected):
    with serving(
        open_engine(write_speaking_model(tmp_path / "model.gguf", MARKUPS[form], phrases))
    ) as served:
        for path in CHAT, MESSAGES, RESPONSES:
            for stream in False, True:
                history = [*user("First."), *user("Second.")]
                assert reply(served, path, body(path, history), stream) == expected
                assert (
                    "First." in served.requests[-1].prompt.text
                    and "Second." in served.requests[-1].prompt.text
                )
