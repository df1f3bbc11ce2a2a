"""Pictures through the three APIs, in a user's message and in a tool's result."""

import base64

import pytest

from hipfire_cli.engine import Options
from tests.support.seeing_models import IDS, picture
from tests.support.servers import CHAT, serving

FILES = picture(70, 100), picture(135, 66, seed=1)
APIS = CHAT, "/v1/responses", "/v1/messages"


def part(api, sent):
    if isinstance(sent, str) and "/" not in sent:
        return {"type": "input_text" if "responses" in api else "text", "text": sent}
    data = base64.b64encode(sent).decode() if isinstance(sent, bytes) else None
    url = f"data:image/png;base64,{data}" if data else sent
    source = (
        {"type": "base64", "media_type": "image/png", "data": data} if data else {"type": "url", "url": url}
    )
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        "/v1/responses": {"type": "input_image", "image_url": url},
        "/v1/messages": {"type": "image", "source": source},
    }[api]


def body(api, sent, *, in_result=False):
    parts = [part(api, each) for each in sent]
    messages = [{"role": "user", "content": "ab" if in_result else parts}]
    if in_result:
        messages += {
            CHAT: [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
                },
                {"role": "tool", "tool_call_id": "1", "content": parts},
            ],
            "/v1/responses": [
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": parts},
            ],
            "/v1/messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]},
            ],
        }[api]
    return (
        {"input": messages, "max_output_tokens": 1}
        if "responses" in api
        else {"messages": messages, "max_tokens": 1}
    )


@pytest.fixture
def serve(open_, model_of, tmp_path):
    return lambda kind, **flags: serving(
        open_(model_of(kind).write(tmp_path), **model_of(kind).flags | flags)
    )


def prompt_of(served, api, sent, **where):
    status, reply = served.ask(api, body(api, sent, **where))
    assert status == 200, reply
    return served.requests[-1].prompt


@pytest.mark.parametrize("in_result", [False, True], ids=["a user's", "a tool's"])
@pytest.mark.parametrize("kind", ["qwen3.5", "gemma 31b"])
def test_every_api_gives_the_same_prompt_with_its_parts_in_order(serve, kind, in_result):
    with serve(kind) as served:
        sent = "cd", FILES[0], "ef", "gh", FILES[1]
        first, *others = (prompt_of(served, api, sent, in_result=in_result) for api in APIS)
    assert all(each.ids == first.ids for each in others)
    assert [frame.picture.data for frame in first.frames] == list(FILES)
    shown = first.text.replace("<|vision_start|><|image_pad|><|vision_end|>", "@").replace("<|image|>", "@")
    if in_result and kind != "qwen3.5":
        assert "cd[The picture follows.]ef\n\ngh[The" in shown and shown.endswith(
            "user\n@@<|im_end|>\n<|im_start|>assistant"
        )
    else:
        assert "cd@ef\n\ngh@" in shown


@pytest.mark.parametrize("api", APIS)
def test_a_bad_picture_gets_a_400_and_harms_nothing(serve, api, tmp_path):
    (file := tmp_path / "private.png").write_bytes(FILES[0])
    with serve("qwen3.5") as served:
        for sent in FILES[0][:999], str(file), file.as_uri(), f"{served.url}/picture.png":
            status, reply = served.ask(api, body(api, [sent]))
            assert status == 400 and "Could not process image" in reply["error"]["message"]
        assert served.ask(api, body(api, [FILES[0][:999]], in_result=True))[0] == 400
        assert "image was left out" in prompt_of(served, api, [file.as_uri()], in_result=True).text
        assert prompt_of(served, api, FILES).frames


@pytest.mark.parametrize("api", APIS)
def test_without_a_tower(serve, api):
    with serve("qwen3.5", mmproj="off") as served:
        status, reply = served.ask(api, body(api, FILES))
        assert status == 400 and "--mmproj" in reply["error"]["message"]
        assert "image was left out" in prompt_of(served, api, FILES, in_result=True).text


def test_other_forms_and_the_counts(serve):
    url = part("/v1/responses", FILES[0])["image_url"]
    with serve("qwen3.5") as served:
        ids, asked = prompt_of(served, CHAT, FILES[:1]).ids, body(CHAT, FILES[:1])
        bare = {
            "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}],
            "max_tokens": 1,
        }
        assert served.ask(CHAT, bare)[1]["usage"]["prompt_tokens"] == len(ids)
        assert served.requests[-1].prompt.ids == ids
        assert served.ask("/tokenize", asked)[1]["tokens"] == [
            IDS["<|image_pad|>"] if x < 0 else x for x in ids
        ]
        counted = served.ask("/v1/messages/count_tokens", body("/v1/messages", FILES[:1]))[1]
        assert counted["input_tokens"] == len(ids)
        for refused in (
            {"type": "input_image", "file_id": "1"},
            {"type": "video_url", "video_url": {"url": url}},
        ):
            assert served.ask("/v1/responses", {"input": [{"role": "user", "content": [refused]}]})[0] == 400


def test_a_template_that_knows_no_parts_still_shows_the_picture(open_, model_of, tmp_path):
    (template := tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}[{{ m.content + '' }}]{% endfor %}"
    )
    engine = open_(model_of("smolvlm").write(tmp_path), chat_template_file=template)
    prompt = engine.request("ab", Options(images=FILES[:1])).prompt
    assert prompt.text == "[<image>ab]" and len(prompt.frames) == 5
