"""`/tokenize` and `/detokenize`, which take llama.cpp's fields and vLLM's, and answer with both."""

import math
from typing import Any

from pydantic import AliasChoices, Field

from hipfire_cli.engine import Options
from hipfire_cli.request.prompt_builder import PromptBuilder
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.bodies import Fields
from hipfire_cli.server.preparation import chat_ids
from hipfire_cli.server.wire import Json

_MOST_PIECES = 1 << 20


class _Tokenize(Fields):
    text: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Fields):
    tokens: list[int]


def tokenize(prompts: PromptBuilder, sent: Json, defaults: Options) -> Json:
    tokenizer, with_pieces = prompts.tokenizer, False
    if "messages" in sent:
        ids = chat_ids(prompts, sent, defaults)
    else:
        body = _Tokenize.read(sent)
        # Each keeps its own server's default.
        adds, with_pieces = (
            "prompt" in sent if body.add_special is None else body.add_special,
            body.with_pieces,
        )
        encode = tokenizer.encode if body.parse_special else tokenizer.encode_marked
        ids = encode(body.text, None if adds else False, most=_MOST_PIECES if with_pieces else math.inf)
    tokens: list[Any] = ids
    if with_pieces:
        if len(ids) > _MOST_PIECES:
            message = f"with_pieces takes a text of at most {_MOST_PIECES:,} tokens."
            raise ApiError(400, "invalid_value", message, "with_pieces")
        pieces = {id_: {"id": id_, "piece": _piece(tokenizer.token_bytes(id_))} for id_ in set(ids)}
        tokens = [pieces[id_] for id_ in ids]
    return {"tokens": tokens, "count": len(ids), "max_model_len": prompts.context}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def detokenize(prompts: PromptBuilder, sent: Json) -> Json:
    ids, size = _Detokenize.read(sent).tokens, prompts.tokenizer.size
    if not all(0 <= id_ < size for id_ in ids):
        raise ApiError(400, "invalid_value", f"tokens must be ids from 0 to {size - 1}.", "tokens")
    text = prompts.tokenizer.decode(ids)
    return {"content": text, "prompt": text}
