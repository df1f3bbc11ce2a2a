"""A template of each family's form, with the habits that matter, and a vocabulary of characters for it."""

from typing import NamedTuple

from hipfire_cli.request.prompt_builder import Capacity, PromptBuilder
from hipfire_cli.settings import LoadConfig
from hipfire_cli.text.chat_template import ChatTemplate
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.vocabulary import GEMMA, Vocabulary
from tests.support import gguf_edit
from tests.support.gemma_text import MERGES, tokens_of
from tests.support.random_models import write_llama
from tests.support.scripted_model import scripted


class Markup(NamedTuple):
    """`tokens` starts with the one that ends a turn. A reply also ends at `after_calls`, if there is one."""

    template: str
    tokens: list[str]
    after_calls: str | None = None


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


CHATML = ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def qwen(call):
    return (
        TOOLS
        + "{% for m in messages %}"
        + refusing("m.role == 'system' and not loop.first")
        + "<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        "{{ m.content }}"
        "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
        + call
        + "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        + REPLY
    )


XML_CALL = (
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}\n"
    "</parameter>\n{% endfor %}</function>"
)


def mistral(assistant, result="{{ m.content }}[/TOOL_RESULTS]", *, ids=False):
    """Only the first message may be the system's, and the others alternate but for calls and results."""
    return (
        "{% set turn = namespace(users=true) %}" + TOOLS + "{% for m in messages %}"
        "{% if m.role == 'system' %}" + refusing("not loop.first") + "[SYSTEM_PROMPT]{{ m.content }}"
        "{% elif m.role == 'tool' %}"
        + refusing("m.tool_call_id | length != 9") * ids
        + f"[TOOL_RESULTS]{result}"
        + "{% else %}{% if not m.tool_calls %}"
        + refusing("(m.role == 'user') != turn.users or (m.role != 'user' and not m.content)")
        + "{% set turn.users = not turn.users %}{% endif %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
        + assistant
        + "</s>{% endif %}{% endif %}{% endfor %}"
    )


def mistral_calls(after_name):
    return (
        "{{ m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}"
        + after_name
        + "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    )


MISTRAL = [
    "</s>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[TOOL_CALLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
]
MISTRAL_LIST = (  # It drops the text of a turn with calls.
    "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}"
    ', "id": "{{ c.id }}"}{{ ", " if not loop.last }}{% endfor %}]{% else %}{{ m.content }}{% endif %}'
)
# It knows few keywords of a schema, skips parameters named like them, and puts text after results.
GEMMA_TEMPLATE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, each in v | dictsort %}{{ key }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro declared(s) %}{{ s.type | upper }} {{ s.description }}{{ s.enum }}{{ '?' if s.nullable }}("
    "{{ declared(s['items']) if 'items' in s }}{% for key, each in (s.properties or {}) | dictsort "
    "if key not in ['description', 'type', 'properties', 'required', 'nullable'] %}"
    "{{ key }}:{{ declared(each) }}{% endfor %}){% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }} "
    "{{ declared(t.function.parameters or {}) }}{% endfor %}{% set s = namespace(open=false, role='') %}"
    "{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if not (m.role == s.role == 'assistant') %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}"
    "<tool_call|>{% endfor %}{% for r in messages[loop.index:] if m.tool_calls %}"
    "{% if r.role != 'tool' %}{% break %}{% endif %}"
    "<|tool_response>{{ r.content }}<tool_response|>{% endfor %}"
    "{{ m.content }}{% set s.role, s.open = m.role, m.tool_calls %}"
    "{% if m.content or not m.tool_calls %}<turn|>\n{% endif %}{% endif %}{% endfor %}"
    "{% if not s.open %}<|turn>assistant\n{% endif %}"
)
GEMMA_TOKENS = ["<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']

MARKUPS = {
    "qwen json": Markup(qwen("{{ c.function | tojson }}"), CHATML),
    "qwen xml": Markup(qwen(XML_CALL), CHATML),
    "gemma": Markup(
        GEMMA_TEMPLATE, [*GEMMA_TOKENS, "<|tool_response>", "<tool_response|>"], "<|tool_response>"
    ),
    "llama": Markup(  # It takes one call a turn, and drops the turn's text.
        TOOLS
        + "{% for m in messages %}<|header|>{{ m.role }}\n{% if m.tool_calls %}"
        + refusing("m.tool_calls | length > 1")
        + '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": '
        "{{ m.tool_calls[0].function.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|eot_id|>"
        "{% endfor %}<|header|>assistant{{ '\\n' }}",
        ["<|eot_id|>", "<|header|>"],
    ),
    "mistral": Markup(
        "{# [THINK] #}" + mistral(mistral_calls("")), [*MISTRAL, "[ARGS]", "[THINK]", "[/THINK]"]
    ),
    "mistral ids": Markup(
        mistral(mistral_calls("[CALL_ID]{{ c.id }}"), ids=True), [*MISTRAL, "[ARGS]", "[CALL_ID]"]
    ),
    "mistral list": Markup(
        mistral(MISTRAL_LIST, '{"content": "{{ m.content }}"}[/TOOL_RESULTS]', ids=True), MISTRAL
    ),
    "granite": Markup(  # It shows no calls, nor does the next.
        "Call with <|tool_call|>." + TOOLS + "{% for m in messages %}"
        "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
        "<|start_of_role|>assistant<|end_of_role|>",
        ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"],
    ),
    "smollm": Markup(  # It also skips a later system message.
        "{# xml_tools, <think> #}Call in <tool_call>." + TOOLS + "{% for m in messages %}"
        "{% if loop.first or m.role != 'system' %}<|im_start|>{{ m.role | replace('tool', 'user') }}\n"
        "{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}" + REPLY,
        CHATML,
    ),
}


def prompts_for(markup, context=1 << 16):
    """What builds requests in that markup, without a model."""
    tokenizer = Tokenizer(Vocabulary(*tokens_of(markup.tokens), MERGES, GEMMA, eos_ids=(0,), add_bos=False))
    template = ChatTemplate(markup.template, markup=tokenizer.markup)
    return PromptBuilder(
        tokenizer, template, LoadConfig(), Capacity(context, tokenizer.size, None, 0), None, {}
    )


def write_speaking_model(path, markup, phrases):
    """A model that says these phrases, a token each, and then ends its turn."""
    tokens, kinds = tokens_of(markup.tokens, [each for each in phrases if each not in markup.tokens], 512)
    keys = {"model": "gemma4", "tokens": tokens, "token_type": kinds, "merges": MERGES, "eos_token_id": 0}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"add_bos_token": False}).items()}
    blank = write_llama(path.with_suffix(".blank"), layers=1)
    worded = gguf_edit.rewrite(
        blank, path.with_suffix(".worded"), keys | {"tokenizer.chat_template": markup.template}
    )
    return scripted(worded, path, [*map(tokens.index, phrases), 0])
