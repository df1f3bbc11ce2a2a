"""A small vocabulary of characters, with Gemma's tokens, and a template in its notation."""

from hipfire_cli.text.vocabulary import TokenKind

MERGES = ["a b", "▁ a", "▁ ab", "b b", "▁ ▁", "ab ab", "é a"]
CONTROLS = ["<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>"]
VISIBLE = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>']
TEMPLATE = (
    "{{ bos_token }}{{ '<|think|>' if enable_thinking }}{{ (tools or []) | length }}{% for m in messages %}"
    "<|turn>{{ m.content }}{% for call in m.tool_calls %}<|tool_call>{% endfor %}<turn|>{% endfor %}"
    "<|turn>model\n{% if not enable_thinking %}<|channel>thought\n<channel|>{{ '' }}{% endif %}"
)


def tokens_of(controls, visible=(), size=0):
    normal = [*"▁é", *map(chr, range(33, 127)), *(merge.replace(" ", "") for merge in MERGES)]
    parts = {
        TokenKind.CONTROL: controls,
        TokenKind.USER_DEFINED: visible,
        TokenKind.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        TokenKind.NORMAL: normal + ["</s>"] * ("</s>" not in controls),
    }
    parts[TokenKind.UNUSED] = [f"[{at}]" for at in range(size - sum(map(len, parts.values())))]
    return [token for part in parts.values() for token in part], [
        int(kind) for kind, part in parts.items() for _ in part
    ]


def gemma_keys(phrases=()):
    tokens, kinds = tokens_of(CONTROLS, [*VISIBLE, *phrases], 512)
    keys = {"model": "gemma4", "pre": None, "tokens": tokens, "token_type": kinds, "merges": MERGES}
    keys |= {"eos_token_id": 0, "bos_token_id": 1}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None} | {
        "tokenizer.chat_template": TEMPLATE
    }
