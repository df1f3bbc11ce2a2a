"""A finished request. `dataclasses.asdict` of it is what `hipfire run --json` prints."""

from dataclasses import dataclass
from typing import Any, Literal

from hipfire_cli.speculation.costs import CostSource
from hipfire_cli.speculation.speculator import Mode


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_tok_s: float
    decode_tok_s: float


@dataclass(frozen=True)
class Speculation:
    """`windows` counts every pass after the prompt, the n-gram and AR ones too."""

    mode: Mode
    windows: int
    drafted: int
    accepted: int
    acceptance_by_depth: list[float]
    ngram_windows: int
    ar_windows: int
    mtp_retired: bool
    cost_source: CostSource


@dataclass(frozen=True)
class Result:
    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    model: str
    device: str
    settings: dict[str, Any]
    timings: Timings
    speculation: Speculation
    cached_tokens: int = 0  # of `prompt_tokens`, those that were not read again
