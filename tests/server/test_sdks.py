"""Tool loops and structured output through the official SDKs, with each reply held to the SDK's own types."""

import json
from typing import Literal

import httpx2
import pytest

from tests.support.scripted_model import write_phrase_model
from tests.support.servers import PATIENCE_S, openai, serving, user

anthropic = pytest.importorskip("anthropic")
pydantic = pytest.importorskip("pydantic")

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for m in messages %}"
    "({{ m.role }} {{ m.reasoning_content }}:{{ m.content }}{% for call in m.tool_calls %}"
    "<function={{ call.function.name }}>{{ call.function.arguments.city }}{% endfor %}){% endfor %}"
    "{% if messages[-1].role == 'tool' %}[results]{% else %}<think>{% endif %}"
)
CALLING = ["Hm.", "</think>", "Looking.\n<tool_call>\n<function=weather>\n<parameter=city>\nTrom"]
CALLING += ["sø\n</parameter>\n</function>\n</tool_call>"]
HISTORY = "(user :Go.)(assistant Hm.:Looking.<function=weather>Tromsø)(tool :rain)[results]"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITY = {"city": "Tromsø"}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
ASK_RESPONSES = {"model": "", "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
ASK_MESSAGES = {"model": "", "max_tokens": 99, "tools": [{"name": "weather", "input_schema": SCHEMA}]}

either_way = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    mood: Literal["glad", "trøtt"]
    sure: bool


@pytest.fixture(scope="module")
def agent(open_engine, tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "model.gguf"
    write_phrase_model(path, CALLING, TEMPLATE, [["[results]", "It ", "rains."]])
    with serving(open_engine(path), api_key="key") as served:
        yield served


@pytest.fixture(scope="module")
def built_in(open_engine):
    with serving(open_engine()) as served:
        yield served


def strictly(client):
    client._strict_response_validation = True
    return client


def openai_client(served):
    return strictly(served.client("key"))


def anthropic_client(served, key="key"):
    http = httpx2.Client(trust_env=False)  # The SDK's own sets options of sockets that wine lacks.
    return strictly(
        anthropic.Anthropic(
            base_url=served.url, api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http
        )
    )


def chat(served, streamed, **request):
    api = openai_client(served).chat.completions
    if not streamed:
        return api.parse(**request) if "response_format" in request else api.create(**request)
    with api.stream(**request) as stream:
        return stream.get_final_completion()


def respond(served, streamed, **request):
    api = openai_client(served).responses
    if not streamed:
        return api.parse(**request) if "text_format" in request else api.create(**request)
    with api.stream(**request) as stream:
        return stream.get_final_response()


def message(served, streamed, **request):
    api = anthropic_client(served).messages
    if not streamed:
        return api.parse(**request) if "output_format" in request else api.create(**request)
    with api.stream(**request) as stream:
        return stream.get_final_message()


@either_way
def test_a_tool_loop_of_chat_completions(agent, streamed):
    ask = {"model": "", "tools": [CHAT_TOOL]}
    first = chat(agent, streamed, **ask, messages=user("Go.")).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", CITY)
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    second = chat(agent, streamed, **ask, messages=[*user("Go."), first.message, result]).choices[0]
    assert (second.message.content, second.finish_reason) == ("It rains.", "stop")
    assert agent.requests[-1].prompt.text == "weather;" + HISTORY


@either_way
def test_a_tool_loop_of_responses(agent, streamed):
    first = respond(agent, streamed, **ASK_RESPONSES, input="Go.")
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == ("Hm.", "Looking.", "completed")
    assert (call.name, json.loads(call.arguments), call.status) == ("weather", CITY, "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    items = [*user("Go."), *first.output, result]
    second = respond(agent, streamed, **ASK_RESPONSES, input=items, instructions="Be brief.")
    assert (second.output_text, second.usage.output_tokens) == ("It rains.", 2)
    assert agent.requests[-1].prompt.text == "weather;(system :Be brief.)" + HISTORY


@either_way
def test_a_tool_loop_of_messages(agent, streamed):
    first = message(agent, streamed, **ASK_MESSAGES, messages=user("Go."))
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert (call.name, call.input) == ("weather", CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "rain"}]}
    ask = {"messages": [*user("Go."), {"role": "assistant", "content": first.content}, *user([result])]}
    ask |= {"model": "", "tools": ASK_MESSAGES["tools"], "system": [{"type": "text", "text": "Be brief."}]}
    second = message(agent, streamed, **ask, max_tokens=9)
    assert ([block.text for block in second.content], second.stop_reason) == (["It rains."], "end_turn")
    assert agent.requests[-1].prompt.text == "weather;(system :Be brief.)" + HISTORY
    counted = anthropic_client(agent).messages.count_tokens(**ask).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_arguments_stream_as_they_are_written(agent):
    ask = {"stream": True, "messages": user("Go.")}
    chunks = openai_client(agent).chat.completions.create(model="", tools=[CHAT_TOOL], **ask)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    events = list(openai_client(agent).responses.create(**ASK_RESPONSES, input="Go.", stream=True))
    blocks = anthropic_client(agent).messages.create(**ASK_MESSAGES, **ask)
    deltas = [event.delta for event in blocks if event.type == "content_block_delta"]
    for parts in (
        [call.function.arguments for call in calls],
        [event.delta for event in events if event.type == "response.function_call_arguments.delta"],
        [delta.partial_json for delta in deltas if delta.type == "input_json_delta"],
    ):
        assert "Trom" in parts and json.loads("".join(parts)) == CITY
    assert [event.sequence_number for event in events] == list(range(len(events)))


@either_way
def test_each_sdk_parses_a_structured_reply(built_in, streamed):
    ask = {"model": "", "extra_body": {"think": False, "seed": 1}}
    reply = chat(built_in, streamed, **ask, messages=user("a"), response_format=Verdict)
    response = respond(built_in, streamed, **ask, input="a", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    assert reply.choices[0].message.parsed == response.output_parsed

    class Sure(pydantic.BaseModel):
        sure: bool

    sent = message(built_in, streamed, **ask, messages=user("a"), max_tokens=99, output_format=Sure)
    assert isinstance(sent.parsed_output, Sure)


@either_way
def test_a_reply_that_is_cut_or_stopped_says_so(agent, streamed):
    ask = ASK_RESPONSES | {"input": "Go.", "max_output_tokens": 3, "stream": streamed}
    cut = openai_client(agent).responses.create(**ask)
    cut = list(cut)[-1].response if streamed else cut
    assert (cut.status, cut.incomplete_details.reason, cut.output[-1].status) == (
        *("incomplete", "max_output_tokens", "incomplete"),
    )
    ask = {"model": "", "messages": user("Go.")}
    assert message(agent, streamed, **ask, max_tokens=1).stop_reason == "max_tokens"
    stopped = message(agent, streamed, **ask, max_tokens=9, stop_sequences=["king"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == (
        *("stop_sequence", "king", "Loo"),
    )


def test_a_last_message_of_the_assistant_s_is_a_prefill(built_in):
    ask = {"model": "", "max_tokens": 4, "extra_body": {"temperature": 0}}
    begun = [*user("Write close: Close the file."), {"role": "assistant", "content": "def close"}]
    assert message(built_in, False, **ask, messages=begun).content[0].text.startswith("(self")
    assert built_in.requests[-1].prompt.text.endswith("</think>\n\ndef close")


def test_thinking_has_its_budget(built_in):
    thinking = {"type": "enabled", "budget_tokens": 3}
    reply = message(built_in, False, model="", max_tokens=20, messages=user("a"), thinking=thinking)
    assert [block.type for block in reply.content][-1] == "text"
    assert built_in.requests[-1].options.reasoning_budget == 3


def test_errors_have_each_api_s_shape(agent):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(agent, "wrong").messages.create(**ASK_MESSAGES, messages=user("a"))
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(agent, True, **ASK_MESSAGES, messages=user("! " * 2000))
    assert (
        anthropic_client(agent).messages.count_tokens(model="", messages=user("! " * 9000)).input_tokens
        > 9000
    )
    with pytest.raises(openai.BadRequestError, match="Nothing is stored"):
        respond(agent, False, model="", input="a", previous_response_id="resp_1")


@pytest.mark.parametrize(
    ("path", "sent", "named"),
    [
        (RESPONSES, {"input": None}, "input is required"),
        (RESPONSES, {"input": []}, "input is not valid"),
        (RESPONSES, {"input": user([{"type": "input_file"}])}, "input[0].content"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a"}]}, "tools[0].type"),
        (RESPONSES, {"text": {"format": {"type": "yaml"}}}, "text.format"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "verbosity"),
        (RESPONSES, {"n": 2}, "n must be 1"),
        (MESSAGES, {"messages": []}, "messages is not valid"),
        (MESSAGES, {"messages": user([{"type": "document"}])}, "messages[0].content[0].type"),
        (
            MESSAGES,
            {"messages": user([{"type": "image"}])},
            "Could not process image: messages[0].content[0]",
        ),
        (MESSAGES, {"messages": user([{"type": "tool_use"}])}, "messages[0].content[0].id"),
        (MESSAGES, {"messages": [{"role": "user"}]}, "messages[0].content is required"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        (MESSAGES, {"stop_sequences": ["a" * 999]}, "stop_sequences"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "a"}}, "tool_choice"),
    ],
)
def test_a_bad_field_is_named_as_its_api_spells_it(built_in, path, sent, named):
    good = {"input": "a"} if path == RESPONSES else {"messages": user("a"), "max_tokens": 1}
    status, body = built_in.ask(path, good | sent)
    assert status == 400 and named in body["error"]["message"]
