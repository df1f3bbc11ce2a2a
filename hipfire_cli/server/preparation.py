"""From a body to the engine's requests. Whatever can be refused is refused here, before the queue."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import BeforeValidator

from hipfire_cli.errors import ContextError, HipfireError, OptionError, PictureError, UnsupportedError
from hipfire_cli.request.chat_request import ChatRequest, as_whole, parse_request
from hipfire_cli.request.options import Options, override
from hipfire_cli.request.prompt_builder import LongPromptError, PromptBuilder, Request
from hipfire_cli.server.api_error import ApiError, ContextExceededError
from hipfire_cli.server.bodies import Fields, ForeignBody
from hipfire_cli.server.wire import Json
from hipfire_cli.text.grammar import GrammarError

MOST_CHOICES = 128
_MOST_STOPS, _LONGEST_STOP = 64, 256  # Other clients wait while each piece of a reply is searched for them.
_MOST_LOGPROBS = 700_000  # in one response, which holds 20 for each of 32,768 tokens
_WITHOUT_EFFECT = (
    "model",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
)


class _StreamOptions(Fields):
    include_usage: bool | None = None


class Delivery(Fields):
    """The fields that only the server has: how many replies, and how they are sent."""

    n: Annotated[int, BeforeValidator(as_whole)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @property
    def others(self) -> Json:
        return {
            name: value for name, value in (self.model_extra or {}).items() if name not in _WITHOUT_EFFECT
        }


class _TextDelivery(Delivery):
    echo: bool = False


@dataclass(frozen=True)
class PreparedRequest:
    """The engine's requests, `delivery.n` in a row for each prompt, and how to answer them."""

    requests: list[Request]
    delivery: Delivery
    notes: list[str]  # for the log
    echo: bool = False
    prompt_only: bool = False  # the one token that is made is not wanted
    foreign: ForeignBody | None = None

    def within(self, keys: list[str]) -> "PreparedRequest":
        """The same, with a prefix cache that only these API keys share."""
        return replace(self, requests=[replace(request, keys=tuple(keys)) for request in self.requests])


@dataclass
class Reader:
    """Reads one body, and turns any fault into a 400 that names the field as the body spelt it."""

    prompts: PromptBuilder
    prompt_field: str
    spellings: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        spelt = self.spellings.get
        try:
            yield
        except ContextError as error:
            param = spelt(self.prompt_field, self.prompt_field)
            tokens = error.tokens if isinstance(error, LongPromptError) else None
            raise ContextExceededError(str(error), param, self.prompts.context, tokens) from None
        except OptionError as error:
            param = spelt(error.field or error.name, error.field or error.name)
            code = "unsupported_parameter" if isinstance(error, UnsupportedError) else "invalid_value"
            raise ApiError(400, code, str(OptionError(param, error.complaint, param)), param) from None
        except PictureError as error:
            raise ApiError(400, error.code, str(error), spelt("messages", "messages")) from None
        except GrammarError as error:
            raise ApiError(400, "invalid_value", str(error), spelt(error.name, error.name)) from None
        except HipfireError as error:
            raise ApiError(400, error.code, str(error)) from None
        except RecursionError:
            raise ApiError(400, "invalid_json", "The body is nested too deeply.") from None

    def parse(self, fields: Mapping[str, object], defaults: Options) -> ChatRequest:
        if self.prompt_field not in fields:
            raise OptionError(self.prompt_field, "is required")
        request = parse_request(fields, defaults)
        self.spellings |= {name: self.spellings.get(sent, sent) for name, sent in request.spellings.items()}
        stops = request.options.stop if "stop" in request.spellings else ()
        if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
            raise OptionError("stop", f"can have at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
        return request

    def chat(self, sent: Json | ForeignBody, defaults: Options) -> tuple[ChatRequest, Delivery]:
        if isinstance(sent, ForeignBody):
            self.spellings |= sent.spellings
            sent = sent.as_chat()
        delivery = Delivery.read(sent)
        return self.parse(delivery.others, defaults), delivery

    def prepared(
        self, parsed: list[ChatRequest], delivery: Delivery, *, echo: bool = False
    ) -> PreparedRequest:
        notes = [
            f"A request has the unknown parameter {name!r:.60}, which is ignored."
            for name in parsed[0].ignored
        ]
        built = [self.prompts.build(each.content, each.options) for each in parsed]
        requests = []
        for request in built:
            options, notes = request.options, notes + request.notes
            if options.logprobs is not None:
                echoed, copies = len(request.prompt.ids) * echo, len(built) * delivery.n
                asked = "max_tokens" in parsed[0].spellings
                options = self._within_logprobs(request, echoed, copies, asked=asked)
            for copy in range(delivery.n):
                seeded = options if options.seed is None else replace(options, seed=options.seed + copy)
                requests.append(
                    replace(request, options=seeded, scores_prompt=echo and options.logprobs is not None)
                )
        return PreparedRequest(requests, delivery, notes, echo)

    def _within_logprobs(self, request: Request, echoed: int, copies: int, *, asked: bool) -> Options:
        """Refuses a length that was `asked` for if its log-probabilities are too many, and else limits it."""
        options = request.options
        room = _MOST_LOGPROBS // (copies * (1 + (options.logprobs or 0))) - echoed
        most = min(options.max_tokens or room + 1, self.prompts.context - len(request.prompt.ids))
        if room < (most if asked else 1):
            complaint = f"would give over {_MOST_LOGPROBS:,} values, which is the limit. Ask for fewer tokens"
            raise OptionError("logprobs", complaint)
        return options if most <= room else replace(options, max_tokens=room)


def prepare_chat(prompts: PromptBuilder, sent: Json | ForeignBody, defaults: Options) -> PreparedRequest:
    foreign, reader = sent if isinstance(sent, ForeignBody) else None, Reader(prompts, "messages")
    with reader.refusing():
        request, delivery = reader.chat(sent, defaults)
        if not 1 <= delivery.n <= (1 if foreign else MOST_CHOICES):
            raise OptionError(
                "n", "must be 1 in this API" if foreign else f"must be from 1 to {MOST_CHOICES}"
            )
        prepared = reader.prepared([request], delivery)
    return replace(prepared, foreign=foreign, notes=prepared.notes + (foreign.notes() if foreign else []))


def prepare_text(prompts: PromptBuilder, sent: Json, defaults: Options) -> PreparedRequest:
    with (reader := Reader(prompts, "prompt")).refusing():
        delivery = _TextDelivery.read(sent)
        fields, given = delivery.others, sent.get("prompt")
        if "messages" in fields:
            raise UnsupportedError.of("messages", "Send them to /v1/chat/completions")
        if delivery.echo and fields.get("suffix"):
            raise UnsupportedError.of("echo", "It cannot go with a suffix")
        prompt_only = delivery.echo and fields.get("max_tokens") == 0
        several = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if not 1 <= len(several) * delivery.n <= MOST_CHOICES:
            raise OptionError("n", f"times the prompts must be from 1 to {MOST_CHOICES}")
        raw, fields = override(defaults, {"raw": True}), fields | ({"max_tokens": 1} if prompt_only else {})
        parsed = [reader.parse(fields | {"prompt": prompt}, raw) for prompt in several]
        return replace(reader.prepared(parsed, delivery, echo=delivery.echo), prompt_only=prompt_only)


def chat_ids(prompts: PromptBuilder, sent: Json | ForeignBody, defaults: Options) -> list[int]:
    """A chat's tokens, even if they would not fit the context."""
    with (reader := Reader(prompts, "messages")).refusing():
        request, _ = reader.chat(sent, defaults)
        return prompts.count(request.content, request.options)
