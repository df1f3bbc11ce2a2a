import time

import pytest

from hipfire_cli.errors import UsageError
from hipfire_cli.text.chat_template import ChatTemplate

HELLO = [{"role": "user", "content": "Hi"}]
CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_thinking_is_on_unless_turned_off(metadata, tokenizer):
    template = ChatTemplate.from_metadata(metadata, tokenizer)
    thinking, direct = template.render(HELLO), template.render(HELLO, enable_thinking=False)
    assert (thinking, direct) == (CHATML + "<think>\n", CHATML + "<think>\n\n</think>\n\n")
    assert (
        list(map(template.format.reasoning.left_open, (thinking, direct))) == [True, False]
        and not template.is_fallback
    )


def test_fallback():
    template = ChatTemplate(None)
    assert template.is_fallback and template.render(HELLO) == CHATML


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% generation %}{{ bos_token ~ reasoning_effort }}{% endgeneration %}", "<s>low"),
        ("{{ tools | tojson }}", '[{"z": "<é>", "a": 1}]'),
        ("{{ strftime_now('%Y') }}", time.strftime("%Y")),
        ("{% for n in [1, 2, 3] %}\n  {% if loop.last %}{% break %}{% endif %}{{ n * 2 }}{% endfor %}", "24"),
        (
            "{% set s = namespace() %}{% for m in [0] %}{% set s.n = loop.length %}{% endfor %}{{ s.n }}",
            "1",
        ),
        ("{% for x in absent %}{% else %}{{ enable_thinking is defined }}{% endfor %}", "False"),
    ],
)
def test_dialect(source, expected):
    template = ChatTemplate(source, bos_token="<s>")
    assert template.render(HELLO, reasoning_effort="low", tools=[{"z": "<é>", "a": 1}]) == expected


def test_a_refusal_is_the_users_mistake():
    with pytest.raises(UsageError, match="refuses this request: Unexpected effort max"):
        ChatTemplate("{{ raise_exception('Unexpected effort ' + reasoning_effort) }}").render(
            HELLO, reasoning_effort="max"
        )
