"""llama.cpp's `/infill`, which editors call to complete code at the cursor."""

import math
import re
import time
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hipfire_cli.engine import Options, Piece, Result
from hipfire_cli.errors import UnsupportedError
from hipfire_cli.request.chat_request import as_whole
from hipfire_cli.request.options import override
from hipfire_cli.request.prompt_builder import PromptBuilder
from hipfire_cli.request.reply_builder import ReplyPart
from hipfire_cli.server.api_error import ApiError
from hipfire_cli.server.bodies import Fields
from hipfire_cli.server.preparation import Delivery, PreparedRequest, Reader
from hipfire_cli.server.wire import Json
from hipfire_cli.server.writer import Choice, Writer, timings
from hipfire_cli.text.infill import Infill

# Each of the samplers that a request can list, with the value that stands for leaving it out.
_SAMPLERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_LINE_START = re.compile(r"\n([ \t]*)(?=\S)")


class _File(Fields):
    text: str
    filename: str = "file"


class InfillDelivery(Delivery):
    input_prefix: str
    input_suffix: str
    input_extra: tuple[_File, ...] = Field((), strict=False)
    prompt: str = ""  # which follows the prefix
    samplers: list[str] | None = None
    n_indent: Annotated[int, BeforeValidator(as_whole)] = 0  # a line with less ends the reply
    t_max_predict_ms: float = 0  # and so does any line that begins after this long
    response_fields: list[str] | None = None
    # llama.cpp's server does nothing with the first, and hipfire chooses a sequence itself.
    t_max_prompt_ms: Any = None
    id_slot: Any = None


def prepare_infill(prompts: PromptBuilder, sent: Json, defaults: Options) -> PreparedRequest:
    with (reader := Reader(prompts, "prompt")).refusing():
        body = InfillDelivery.read(sent)
        fields, notes = body.others | {"prompt": ""}, []
        for name in (name for name in ("messages", "suffix", "n_probs", "logprobs") if fields.get(name)):
            raise UnsupportedError.of(name, "Use /v1/completions")
        if body.n != 1:
            raise UnsupportedError.of("n", "Use /v1/completions")
        prompt_only = fields.get("n_predict") == 0  # An editor fills the prefix cache so.
        parsed = reader.parse(
            fields | ({"n_predict": 1} if prompt_only else {}), override(defaults, {"raw": True})
        )
        options = parsed.options
        if body.samplers is not None:
            options = override(
                options, {name: off for name, off in _SAMPLERS.items() if name not in body.samplers}
            )
            unknown = sorted(set(body.samplers) - {*_SAMPLERS, "penalties"})
            notes = [
                f"A request lists the sampler {name!r:.40}, which hipfire does not have." for name in unknown
            ]
        files = [(each.filename, each.text) for each in body.input_extra]
        content = Infill(body.input_prefix + body.prompt, body.input_suffix, files)
        prepared = reader.prepared([replace(parsed, content=content, options=options)], body)
    return replace(prepared, prompt_only=prompt_only, notes=prepared.notes + notes)


class InfillWriter(Writer):
    names_events = False

    def __init__(self, prepared: PreparedRequest, model: str) -> None:
        super().__init__(prepared, model)
        assert isinstance(prepared.delivery, InfillDelivery)
        self._body, self._deadline, self._is_cut = prepared.delivery, math.inf, prepared.prompt_only
        self._texts: list[str] = []
        self._indent = ""  # a line break and the indentation so far, held back until the line's text shows
        self._last: Json = {}

    def start(self) -> list[Json]:
        return []

    def add(self, choice: Choice, part: ReplyPart) -> list[Json]:
        assert isinstance(part, Piece)
        if self._is_cut:
            return []
        if self._body.t_max_predict_ms > 0:
            self._deadline = min(self._deadline, time.monotonic() + self._body.t_max_predict_ms / 1000)
        text, is_late = self._indent + part.text, time.monotonic() > self._deadline
        ends = (
            line.start()
            for line in _LINE_START.finditer(text)
            if is_late or len(line[1]) < self._body.n_indent
        )
        if (end := next(ends, None)) is not None:
            self._is_cut = choice.reply.halted = True
            text, self._indent = text[: end + 1], ""
        else:
            line = text[max(text.rfind("\n"), 0) :]
            self._indent = line if line.startswith("\n") and line.isspace() else ""
            text = text.removesuffix(self._indent)
        self._texts.append(text)
        return [{"index": 0, "content": text, "stop": False}] if text else []

    def finish(self, choice: Choice, result: Result) -> list[Json]:
        tokens = 0 if self.prepared.prompt_only else len(result.token_ids)
        is_limit = self._is_cut or result.finish_reason == "length"
        self._texts.append(self._indent)
        self._last = {
            "index": 0,
            "content": self._indent,
            "model": self.model,
            "stop": True,
            "stop_type": "limit" if is_limit else "word" if result.stop_string else "eos",
            "stopping_word": "" if is_limit else result.stop_string or "",
            "has_new_line": "\n" in "".join(self._texts),
            "tokens_predicted": tokens,
            "tokens_evaluated": result.prompt_tokens,
            "tokens_cached": result.prompt_tokens + tokens,
            "truncated": False,
            "timings": timings(result),
        }
        return [self._last]

    def whole(self) -> Json:
        whole = self._last | {"content": "".join(self._texts)}
        paths = whole | {f"timings/{name}": value for name, value in self._last["timings"].items()}
        wanted = self._body.response_fields
        return {path: paths[path] for path in wanted if path in paths} if wanted else whole

    def failure(self, error: ApiError) -> Json:
        return error.body
