"""The official client against the built-in model: replies, parameters and refusals."""

import pytest

from hipfire_cli.engine import Options
from tests.support.engines import CLOSE, answer
from tests.support.servers import CHAT, COMPLETIONS, openai, serving, user

GREEDY = {"model": "gpt-5", "temperature": 0, "max_tokens": 24, "extra_body": {"think": False}}
BODY = {"messages": user(CLOSE), "max_tokens": 1}


@pytest.fixture(scope="module")
def served(open_engine):
    with serving(open_engine()) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    return served.client()


@pytest.fixture(scope="module")
def twin(open_engine):
    """The same model, outside the server."""
    return open_engine(context=1023)


@pytest.fixture
def requests(served):
    served.requests.clear()
    return served.requests


def test_a_conversation_is_the_engine_s_and_its_second_turn_is_cached(client, twin):
    expected = answer(twin, max_tokens=200)
    first = client.chat.completions.create(messages=user(CLOSE), **GREEDY | {"max_tokens": 200})
    choice, usage = first.choices[0], first.usage
    assert (first.object, first.model, choice.finish_reason) == ("chat.completion", "flash-next:tiny", "stop")
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, len(expected.token_ids))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    messages = [*user(CLOSE), choice.message, *user("Write read: Read a line.")]
    second = client.chat.completions.create(messages=messages, **GREEDY)
    assert 0 < second.usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
    messages[1] = choice.message.model_dump()  # With its nulls.
    assert second.choices[0].message.content == answer(twin, prompt=messages, max_tokens=24).text


def test_a_stream_adds_up_to_the_whole_reply_reasoning_included(client, twin):
    expected = answer(twin, think=True, max_tokens=80)
    request = {"model": "", "messages": user(CLOSE), "temperature": 0, "max_completion_tokens": 80}
    whole = client.chat.completions.create(**request).choices[0]
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert reasoning == whole.message.reasoning_content == expected.reasoning != ""
    assert "".join(delta.content or "" for delta in deltas) == whole.message.content == expected.text
    assert deltas[0].role == "assistant" and len({chunk.id for chunk in [*chunks, last]}) == 1
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * len(chunks[1:]) + [
        whole.finish_reason
    ]
    assert last.choices == [] and last.usage.completion_tokens == len(expected.token_ids)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_text_completions_plain_streamed_and_from_ids(client, twin):
    prompt = "def close(self):"
    expected = answer(twin, Options(raw=True, temperature=0, max_tokens=24), prompt)
    for form in prompt, [prompt], twin.loaded.tokenizer.encode(prompt):
        whole = client.completions.create(prompt=form, **GREEDY)
        assert (whole.object, whole.choices[0].text) == ("text_completion", expected.text)
    chunks = [chunk.choices[0] for chunk in client.completions.create(prompt=prompt, stream=True, **GREEDY)]
    assert "".join(chunk.text for chunk in chunks) == expected.text and chunks[-1].finish_reason == "length"


def test_stop_strings_and_seeds(client, twin):
    stopped = client.chat.completions.create(messages=user(CLOSE), stop=["", "self"], **GREEDY).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("def close(", "stop")
    texts = [
        client.chat.completions.create(messages=user(CLOSE), seed=seed, **GREEDY | {"temperature": 1.5})
        .choices[0]
        .message.content
        for seed in (5, 6, 5)
    ]
    assert texts[1] != texts[0] == texts[2] == answer(twin, temperature=1.5, seed=5, max_tokens=24).text


def test_models_and_health(client, served):
    (model,) = client.models.list()
    assert model.id == client.models.retrieve("any/name").id == "flash-next:tiny"
    assert served.ask("/health") == (200, {"status": "ok", "context": 1024})


SAMPLER = {"temperature": 0.5, "top_k": 7, "top_p": 0.6, "min_p": 0.1, "seed": 3, "repeat_penalty": 1.1}
SAMPLER |= {"presence_penalty": 0.2, "frequency_penalty": -0.3, "penalty_window": 9, "ignore_eos": True}


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        (SAMPLER, SAMPLER),
        ({"repetition_penalty": 1.2, "repeat_last_n": 5}, {"repeat_penalty": 1.2, "penalty_window": 5}),
        ({"top_k": -1, "seed": -1, "stop": None, "top_p": None}, {"top_k": 0, "seed": None, "top_p": 0.95}),
        ({"max_completion_tokens": 2.0, "seed": -2}, {"max_tokens": 2, "seed": 2**64 - 2}),
        ({"cache_prompt": False, "spec": "off"}, {"reuse_prefix": False, "spec": "off"}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"think": False, "presence_penalty": 1.5}),
        ({"enable_thinking": False}, {"think": False}),
        ({"thinking": {"type": "disabled"}}, {"think": False}),
        ({"reasoning_effort": "none"}, {"think": False, "reasoning_effort": None}),
        ({"reasoning": {"effort": "low"}}, {"think": True, "reasoning_effort": "low"}),
        ({"store": True, "n": 1, "logprobs": False, "logit_bias": {}, "tools": [], "user": "a"}, {}),
        ({"response_format": {"type": "text"}, "tool_choice": "auto", "metadata": {"a": "b"}}, {}),
    ],
)
def test_parameters_reach_the_engine(served, requests, sent, options):
    assert served.ask(CHAT, BODY | sent)[0] == 200
    assert {name: getattr(requests[0].options, name) for name in options} == options


def test_the_messages_that_agents_send(served, requests):
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b \ud83d"}]
    messages = [{"role": "system", "content": "one"}, {"role": "developer", "content": "two"}, *user(parts)]
    assert served.ask(CHAT, BODY | {"messages": messages})[0] == 200
    assert requests[0].prompt.text.startswith(
        "<|im_start|>system\none\n\ntwo<|im_end|>\n<|im_start|>user\na\n\nb \ufffd<|"
    )


def test_an_unknown_parameter_is_noted_once(served):
    assert [served.ask(CHAT, BODY | {"colour": 1})[0] for _ in range(2)] == [200, 200]
    assert sum("'colour'" in line for line in served.log) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("typical_p", 0.5), ("echo", True), ("best_of", 2), ("functions", [{"name": "a"}])],
)
def test_what_would_change_the_result_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported") as refusal:
        client.chat.completions.create(model="", messages=user("a"), extra_body={name: value})
    error = refusal.value
    assert (error.type, error.code, error.param) == ("invalid_request_error", "unsupported_parameter", name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", 3), ("top_p", "1"), ("max_completion_tokens", 0), ("seed", 1.5), ("stop", [1])],
        *[("stop", "a" * 999), ("stream", "yes"), ("cache_prompt", 0), ("think", "no"), ("tools", {})],
        *[("messages", None), ("messages", []), ("messages", user([{"type": "video_url"}]))],
        *[("n", 0), ("grammar", "a"), ("top_logprobs", 99), ("response_format", {"type": "json_schema"})],
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}),
        *[("tool_choice", "required"), ("tool_choice", []), ("temperature", float("nan"))],
    ],
)
def test_a_bad_value_is_refused_by_name(served, name, value):
    status, body = served.ask(CHAT, BODY | {name: value})
    assert (status, body["error"]["param"]) == (400, name) and "--" not in body["error"]["message"]


@pytest.mark.parametrize("prompt", [None, "", [], [2048], [-1], [True], ["a", 1], {"a": 1}])
def test_a_bad_prompt_is_refused(served, prompt):
    status, body = served.ask(COMPLETIONS, {"prompt": prompt})
    assert status == 400 and "prompt" in body["error"]["message"]


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b'{"a": "\xff"}', b"[" * 9999, b"9" * 9999], ids=len)
def test_a_body_that_is_no_json_object_is_refused(served, data):
    status, body = served.ask(CHAT, data)
    assert (status, body["error"]["code"]) == (400, "invalid_json")


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_before_any_stream_begins(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"length is 1024 .* has \d+ tokens") as refusal:
        client.chat.completions.create(model="", messages=user(CLOSE * 200), stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_other_routes_say_which_there_are(client, served):
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.moderations.create(input="a")
    assert served.ask(CHAT)[0] == 405


@pytest.mark.parametrize(
    ("sent", "param", "complaint"),
    [
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "must be true or false"),
        ({"reasoning": {"effort": 1}}, "reasoning.effort", "must be a string"),
        (
            {"thinking": {"budget_tokens": -9}},
            "thinking.budget_tokens",
            "must be a whole number of at least 0",
        ),
        ({"repeat_last_n": -5}, "repeat_last_n", "must be a whole number"),
        ({"tools": [{"function": {"name": "a"}}, []]}, "tools[1]", "must be an object"),
        ({"tool_choice": {"function": {"name": "a b"}}}, "tool_choice.function.name", "must be a name"),
        ({"messages": [*user("a"), {"role": "robot", "content": ""}]}, "messages[1].role", "must be one of"),
    ],
)
def test_a_fault_is_named_by_its_path_as_it_was_spelt(served, sent, param, complaint):
    error = served.ask(CHAT, BODY | sent)[1]["error"]
    assert error["param"] == param and error["message"].startswith(f"{param} {complaint}")
