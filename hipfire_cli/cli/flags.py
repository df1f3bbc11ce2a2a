"""The flags that several commands share, singly and in groups.

A group is a dataclass, which a command takes as one parameter; `expand_groups` shows Typer its fields.
"""

import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hipfire_cli.cli.terminal import Terminal
from hipfire_cli.errors import UsageError
from hipfire_cli.reporter import Reporter
from hipfire_cli.settings import DEFAULT_DEPTH, MAX_DEPTH, CacheType, Requantize, Settings, Spec, duration

if TYPE_CHECKING:
    from hipfire_cli.engine import Engine, Options
    from hipfire_cli.resident.client import ResidentEngine

# The panels of --help.
MODEL = "Model"
PROMPT = "Prompt"
PREFIX_CACHE = "Prefix cache"
SAMPLING = "Sampling"
CONSTRAINT = "Structured output"
SPECULATION = "Speculation"
OUTPUT = "Output"

MODEL_HELP = "A GGUF path, a built-in name such as smollm2:360m or flash-next:tiny, or owner/repo:quant."

ModelFlag = Annotated[
    str | None, Option("-m", "--model", metavar="MODEL", help=MODEL_HELP, rich_help_panel=MODEL)
]
DeviceFlag = Annotated[
    str | None,
    Option(
        help="auto, hip, cuda or cpu; hip:1 picks a card. hip:0,cuda:0,cpu splits the layers.",
        rich_help_panel=MODEL,
    ),
]
SplitFlag = Annotated[
    str | None,
    Option(metavar="N,N", help="How many layers each of those devices gets.", rich_help_panel=MODEL),
]
GpuLayersFlag = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Put only the last N layers on the card, and the rest on the CPU. Also -ngl.",
        rich_help_panel=MODEL,
    ),
]
ContextFlag = Annotated[
    int | None,
    Option(
        "-c",
        "--context",
        "--ctx-size",
        callback=lambda tokens: tokens or None,
        help="Tokens of prompt and reply together. By default, or with 0, the trained length or what fits.",
        rich_help_panel=MODEL,
    ),
]
ThreadsFlag = Annotated[int | None, Option(help="Threads of the CPU back end.", rich_help_panel=MODEL)]
ExpertCacheFlag = Annotated[
    int | None,
    Option(
        metavar="MIB",
        help="The card's cache of experts. By default, what is free if they do not all fit.",
        rich_help_panel=MODEL,
    ),
]
RequantizeFlag = Annotated[
    Requantize | None,
    Option(help="Narrow the dense weights: faster, and less exact.", rich_help_panel=MODEL),
]
CacheTypeKFlag = Annotated[
    CacheType | None,
    Option(help="How attention's keys are kept. q8_0 nearly halves them.", rich_help_panel=MODEL),
]
CacheTypeVFlag = Annotated[CacheType | None, Option(help="The same for its values.", rich_help_panel=MODEL)]
ChatTemplateFlag = Annotated[
    Path | None,
    Option(metavar="FILE", help="A Jinja template to use in place of the model's.", rich_help_panel=MODEL),
]
KeepAliveFlag = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Leave the model loaded in the background for later calls, until it has been idle this long: "
        "10m, 1h, or -1 for ever. 0 loads it in this process even if it is resident.",
        rich_help_panel=MODEL,
    ),
]
DRAFT_HELP = (
    "What guesses tokens ahead: an EAGLE-3, DFlash or DSpark drafter, a smaller model with the same "
    "vocabulary, or a file with the model's multi-token prediction (MTP) head."
)
DraftFlag = Annotated[str | None, Option(metavar="MODEL", help=DRAFT_HELP, rich_help_panel=MODEL)]
SystemFlag = Annotated[str | None, Option(help="The system message.", rich_help_panel=PROMPT)]
ThinkFlag = Annotated[
    bool | None, Option("--think/--no-think", help="Reason before answering.", rich_help_panel=PROMPT)
]

SpecFlag = Annotated[
    Spec | None,
    Option(
        help="What drafts tokens for the model to check, which is faster and gives the same reply. "
        "auto takes --draft, else the model's MTP head, else repeats of earlier text (ngram). "
        "Without --draft, eagle3, dflash and dspark fetch the model's published drafter.",
        rich_help_panel=SPECULATION,
    ),
]
MtpKFlag = Annotated[
    int | None,
    Option(
        help=f"The most drafts at a time: 1 to {MAX_DEPTH}, by default {DEFAULT_DEPTH} or a whole block.",
        rich_help_panel=SPECULATION,
    ),
]
FIXED_DEPTH_HELP = "Always draft --mtp-k tokens, even where fewer or none would be faster."

PlotFlag = Annotated[
    Path | None, Option(help="Also draw the chart to this .svg file.", rich_help_panel=OUTPUT)
]
JsonFlag = Annotated[bool, Option("--json", help="Print one line of JSON.", rich_help_panel=OUTPUT)]
QuietFlag = Annotated[
    bool,
    Option("-q", "--quiet", help="Hide reasoning, progress and statistics.", rich_help_panel=OUTPUT),
]


@dataclass(frozen=True)
class ModelFlags:
    """Which model to load, and onto what."""

    model: ModelFlag = None
    device: DeviceFlag = None
    split: SplitFlag = None
    gpu_layers: GpuLayersFlag = None
    context: ContextFlag = None
    threads: ThreadsFlag = None
    draft: DraftFlag = None
    expert_cache: ExpertCacheFlag = None
    requantize: RequantizeFlag = None
    chat_template_file: ChatTemplateFlag = None
    cache_type_k: CacheTypeKFlag = None
    cache_type_v: CacheTypeVFlag = None

    def applied_to(self, settings: Settings, spec: Spec | None) -> Settings:
        from hipfire_cli.engine.arguments import overridden

        own = {
            name: value for name, value in asdict(self).items() if name not in ("context", "threads", "draft")
        }
        return overridden(settings, spec=spec, **own)

    def open(self, spec: Spec | None, settings: Settings, terminal: Terminal, parallel: int = 1) -> "Engine":
        from hipfire_cli.engine import Engine

        report: dict[str, Any] = {"note": terminal.warn, "progress": terminal.progress}
        engine = Engine(**asdict(self), spec=spec, parallel=parallel, settings=settings, **report)
        terminal.inform(f"{engine.model} on {engine.device}")
        return engine

    def attach_or_open(
        self, spec: Spec | None, settings: Settings, terminal: Terminal, parallel: int = 1
    ) -> "Engine | ResidentEngine":
        """The resident model, if there is one or the settings ask for one."""
        from hipfire_cli.engine.arguments import check_limits
        from hipfire_cli.resident.client import attach
        from hipfire_cli.resident.protocol import Load

        check_limits(self.context, self.threads, parallel)
        load, reporter = (
            Load(self.applied_to(settings, spec), self.context, self.threads, self.draft),
            Reporter(terminal.warn, terminal.progress),
        )
        if settings.keep_alive_s == 0 or not (engine := attach(load, reporter)):
            return self.open(spec, settings, terminal, parallel)
        terminal.inform(f"{engine.model} on {engine.device}")
        return engine


def with_keep_alive(settings: Settings, text: str | None) -> Settings:
    try:
        return settings if text is None else replace(settings, keep_alive_s=duration(text))
    except ValueError as expected:
        raise UsageError(f"--keep-alive {text!r:.40} is not valid. Use {expected}.") from None


@dataclass(frozen=True)
class CacheFlags:
    """Where conversations are kept for their next turn."""

    cache_ram: Annotated[
        int | None,
        Option(
            metavar="MIB",
            help=f"Host memory for conversations that leave the device: {Settings.cache_ram_mib} by default.",
            rich_help_panel=PREFIX_CACHE,
        ),
    ] = None
    cache_dir: Annotated[
        str | None,
        Option(
            metavar="DIR", help="Also keep them here, to outlive a restart.", rich_help_panel=PREFIX_CACHE
        ),
    ] = None
    cache_disk: Annotated[
        int | None,
        Option(
            metavar="MIB",
            help=f"The most that --cache-dir holds: {Settings.cache_disk_mib} by default.",
            rich_help_panel=PREFIX_CACHE,
        ),
    ] = None

    def applied_to(self, settings: Settings) -> Settings:
        from hipfire_cli.engine.arguments import with_prefix_cache

        return with_prefix_cache(settings, **asdict(self))


@dataclass(frozen=True)
class SamplingFlags:
    """The sampler's settings."""

    temperature: Annotated[
        float | None,
        Option("-t", "--temperature", "--temp", help="From 0 (greedy) to 2.", rich_help_panel=SAMPLING),
    ] = None
    top_k: Annotated[
        int | None,
        Option(help="Keep this many candidates, at most 64; 0 keeps 64.", rich_help_panel=SAMPLING),
    ] = None
    top_p: Annotated[
        float | None,
        Option(help="Keep the likeliest tokens, up to this total probability.", rich_help_panel=SAMPLING),
    ] = None
    min_p: Annotated[
        float | None, Option(help="Drop tokens under this share of the likeliest.", rich_help_panel=SAMPLING)
    ] = None
    seed: Annotated[
        int | None,
        Option(help="Make a sampled reply repeatable.", rich_help_panel=SAMPLING),
    ] = None
    repeat_penalty: Annotated[
        float | None,
        Option(help="Scale down the logits of recent tokens; 1 is none.", rich_help_panel=SAMPLING),
    ] = None
    presence_penalty: Annotated[
        float | None, Option(help="Subtract this from each recent token's logit.", rich_help_panel=SAMPLING)
    ] = None
    frequency_penalty: Annotated[
        float | None, Option(help="Subtract this for each recent appearance.", rich_help_panel=SAMPLING)
    ] = None
    penalty_window: Annotated[
        int | None,
        Option(
            "--penalty-window",
            "--repeat-last-n",
            help="How many tokens count as recent: 128 by default, 0 for no penalties.",
            rich_help_panel=SAMPLING,
        ),
    ] = None

    def options(self, **more: Any) -> "Options":
        from hipfire_cli.engine import Options
        from hipfire_cli.engine.options import override

        return override(Options(), asdict(self) | more)


@dataclass(frozen=True)
class ReplyFlags(SamplingFlags):
    """The sampler's settings, and the other flags that shape a reply."""

    system: SystemFlag = None
    think: ThinkFlag = None
    reasoning_effort: Annotated[
        str | None, Option(help="Flash-Next takes xhigh, medium or low.", rich_help_panel=PROMPT)
    ] = None
    reasoning_budget: Annotated[
        int | None, Option(help="End the reasoning after this many tokens.", rich_help_panel=PROMPT)
    ] = None
    json_schema: Annotated[
        str | None,
        Option(
            metavar="SCHEMA",
            help="Make the answer fit this JSON schema: its text, or a file.",
            rich_help_panel=CONSTRAINT,
        ),
    ] = None
    grammar: Annotated[
        str | None,
        Option(
            help="Make it fit this Lark or GBNF grammar: its text, or a file.", rich_help_panel=CONSTRAINT
        ),
    ] = None
    regex: Annotated[
        str | None, Option(help="Make it match this regular expression.", rich_help_panel=CONSTRAINT)
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        Option(
            metavar="ID=N",
            help="Add N, from -100 to 100, to a token's logit. Repeatable.",
            rich_help_panel=SAMPLING,
        ),
    ] = None
    logprobs: Annotated[
        int | None,
        Option(
            metavar="N",
            help="In the JSON, give each token's log-probability and the N likeliest.",
            rich_help_panel=OUTPUT,
        ),
    ] = None
    spec: SpecFlag = None
    mtp_k: MtpKFlag = None
    fixed_depth: Annotated[
        bool, Option("--fixed-depth", help=FIXED_DEPTH_HELP, rich_help_panel=SPECULATION)
    ] = False
    max_tokens: Annotated[
        int | None,
        Option(
            "-n", "--max-tokens", "--n-predict", help="Stop after this many tokens.", rich_help_panel=OUTPUT
        ),
    ] = None
    stop: Annotated[
        list[str] | None, Option(help="End the answer before this text. Repeatable.", rich_help_panel=OUTPUT)
    ] = None
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on when the model ends its turn.", rich_help_panel=OUTPUT)
    ] = False

    def options(self, **more: Any) -> "Options":
        read = {
            "json_schema": _text_or_file("--json-schema", self.json_schema, r"\s*(\{|true|false)"),
            "grammar": _text_or_file("--grammar", self.grammar, r"(?s).*(::=|start\s*:)"),
            "logit_bias": dict(map(_bias, self.logit_bias)) if self.logit_bias else None,
        }
        return super().options(**read | more)


def _text_or_file(flag: str, given: str | None, like_text: str) -> str | None:
    from hipfire_cli.cli.prompt_input import STDIN, read_text

    if given is None or (re.match(like_text, given) and not os.path.lexists(given)):
        return given
    if not os.path.lexists(path := os.path.expanduser(given)) and given != str(STDIN):  # noqa: PTH111
        raise UsageError(f"{flag} {given!r:.60} is neither a file nor the text of one.")
    return read_text(Path(path), warn=Terminal().warn)


def _bias(text: str) -> tuple[str, float]:
    """llama.cpp's ID+N, ID-N and ID-inf work too."""
    if not (match := re.fullmatch(r"(\d+)(?:=|(?=[+-]))([+-]?(?:\d+\.?\d*|\.\d+)|-inf)", text.strip())):
        raise UsageError(f"--logit-bias takes a token id and a number, as in 15043=-5, not {text!r:.40}.")
    return match[1], -100.0 if match[2] == "-inf" else float(match[2])


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, taking the fields of each dataclass parameter in that parameter's place."""
    groups: dict[str, Any] = {}
    flat: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat |= dict(inspect.signature(groups[name]).parameters)
        else:
            flat[name] = parameter

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group.__dataclass_fields__})
        command(**values)

    call.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    call.__dict__["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat.values()]
    )
    return call
