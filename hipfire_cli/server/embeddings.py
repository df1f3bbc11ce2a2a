"""`/v1/embeddings` in OpenAI's form, and `/v1/rerank` in Cohere's and Jina's."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import to_json

from hipfire_cli.engine.embedding import Rows, TextJob, embedding_job, ranking_job
from hipfire_cli.errors import LongTextError, OptionError, UsageError
from hipfire_cli.loading.embedder import Embedder
from hipfire_cli.request.chat_request import as_whole
from hipfire_cli.server.api_error import ApiError, ContextExceededError
from hipfire_cli.server.bodies import Fields, unsupported
from hipfire_cli.server.wire import Json, as_bytes
from hipfire_cli.server.writer import new_id

MOST_TEXTS = 2048
_WITHOUT_EFFECT = ("model", "user", "metadata", "priority", "request_id", "stream")
# What other servers' requests can ask for and hipfire cannot do, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("normalize", "normalized", "add_special_tokens", "use_activation"), (True,)),
    **dict.fromkeys(("input_type", "task", "instruction", "prompt_name", "messages", "rank_fields"), ()),
    **dict.fromkeys(("raw_scores", "late_chunking"), (False,)),
    **dict.fromkeys(("truncation_side", "truncation_direction"), ("right", "Right")),
    **dict.fromkeys(("max_tokens_per_doc", "max_chunks_per_doc", "output_dimension"), ()),
    "embd_normalize": (2,),
    "embed_dtype": ("float32",),
}

Whole = Annotated[int, BeforeValidator(as_whole)]
Note = Callable[[str], None]
Prepared = tuple[TextJob, Callable[[Rows], bytes]]
"""A request's job, and what makes the response of its rows."""


class _Texts(Fields):
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: Whole | None = None  # vLLM's: a length, or -1 for the context

    @property
    def cut(self) -> bool | int:
        tokens = self.truncate_prompt_tokens
        return self.truncate if tokens is None else True if tokens == -1 else tokens

    def check(self, param: str, count: int, note: Note, least: int) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise unsupported(name, "Ignoring it would change the result, so leave it out.")
            if name not in (*_UNSUPPORTED, *_WITHOUT_EFFECT):
                note(f"A request has the unknown parameter {name!r:.60}, which is ignored.")
        if not least <= count <= MOST_TEXTS:
            message = f"{param} has {count:,} texts, but must have from {least} to {MOST_TEXTS:,}."
            raise ApiError(400, "invalid_value", message, param)


class _Embeddings(_Texts):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None


class _Rerank(_Texts):
    query: str
    documents: list[Any] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: Whole | None = Field(None, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False


@contextmanager
def _refusing(model: Embedder, param: str) -> Iterator[None]:
    try:
        yield
    except LongTextError as error:
        reason = error.worded(f"{param}[{error.index}]", '"truncate": true')
        raise ContextExceededError(reason, param, model.builder.context, None) from None
    except OptionError as error:
        raise ApiError(400, "invalid_value", str(error), error.name) from None
    except UsageError as error:
        raise ApiError(400, "invalid_value", str(error), param) from None


def _usage(job: TextJob) -> Json:
    return {"prompt_tokens": job.tokens, "total_tokens": job.tokens}


def embeddings(model: Embedder, sent: Json, name: str, note: Note) -> Prepared:
    body = _Embeddings.read(sent)
    is_several = isinstance(body.input, list) and not (body.input and type(body.input[0]) is int)
    texts = body.input if is_several else [body.input]
    body.check("input", len(texts), note, 1)
    with _refusing(model, "input"):
        job, finish = embedding_job(model, texts, dimensions=body.dimensions, truncate=body.cut)

    def spelt(vector: Rows) -> bytes:
        is_base64 = body.encoding_format == "base64"
        return b'"%s"' % base64.b64encode(vector.tobytes()) if is_base64 else to_json(vector.tolist())

    def respond(rows: Rows) -> bytes:
        # Vectors are spelt one by one, as no other thread can run during a call of an encoder.
        data = (
            b'{"object":"embedding","index":%d,"embedding":%s}' % (index, spelt(vector))
            for index, vector in enumerate(finish(rows))
        )
        rest = as_bytes({"object": "list", "model": name, "usage": _usage(job)})
        return b'%s,"data":[%s]}' % (rest[:-1], b",".join(data))

    return job, respond


def rerank(model: Embedder, sent: Json, name: str, note: Note) -> Prepared:
    body = _Rerank.read(sent)
    body.check("documents", len(body.documents), note, 0)
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    with _refusing(model, "documents"):
        job, finish = ranking_job(model, body.query, texts, top_n=body.top_n, truncate=body.cut)

    def respond(rows: Rows) -> bytes:
        results = [
            vars(each) | ({"document": {"text": texts[each.index]}} if body.return_documents else {})
            for each in finish(rows)
        ]
        return as_bytes(
            {
                "id": new_id("rerank-"),
                "object": "list",
                "model": name,
                "results": results,
                "usage": _usage(job),
            }
        )

    return job, respond
