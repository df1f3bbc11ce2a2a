"""The named models: a TOML card each, with a source, sampling defaults and published row costs."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hipfire_cli.weights.gguf_file import GgufModel, Metadata

_PACKAGE = Path(__file__).parents[1]
MODELS_FOLDER = _PACKAGE / "_models" if (_PACKAGE / "_models").is_dir() else _PACKAGE.parent / "models"

_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True)
class Source:
    """Either a `file` that ships beside the cards, or a `repository` on huggingface.co."""

    file: str | None = None
    repository: str | None = None
    quant: str | None = None
    former_quants: Sequence[str] = ()  # what the name used to fetch, and still finds


@dataclass(frozen=True)
class RowCosts:
    """A window of n rows takes base_ms + per_row_ms * (n - 1), drafting included."""

    base_ms: float
    per_row_ms: float


@dataclass(frozen=True)
class Card:
    """Sampling tables are keyed like the flags: `temperature`, `top_k`, `presence_penalty` and so on."""

    name: str
    description: str
    architecture: str
    source: Source
    like: str | None = None  # another upload of the same model, whose card fills the gaps in this one
    general_name: str | None = None  # if set, the card fits only files with this `general.name`
    max_tokens: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    thinking_sampling: Mapping[str, float] = field(default_factory=dict)
    row_costs: Mapping[str, RowCosts] = field(default_factory=dict)  # by gfx target

    def sampling_defaults(self, thinking: bool) -> Mapping[str, float]:
        return self.thinking_sampling if thinking and self.thinking_sampling else self.sampling


@cache
def cards() -> Mapping[str, Card]:
    """Every card, by name."""
    read = (tomllib.loads(path.read_text(encoding="utf-8")) for path in MODELS_FOLDER.glob("*.toml"))
    tables = {table["name"]: table for table in read}
    return {name: _card(tables.get(tables[name].get("like"), {}) | tables[name]) for name in sorted(tables)}


def card_for(model: GgufModel) -> Card | None:
    """The card of the very model if it has one, else that of its architecture."""
    family = [card for card in cards().values() if card.architecture == model.architecture and not card.like]
    by_name = {card.general_name: card for card in family}
    return by_name.get(model.metadata.string("general.name", "")) or by_name.get(None)


def file_sampling(metadata: Metadata) -> dict[str, float]:
    """The file's own `general.sampling.*`, keyed like a card's tables."""
    declared = metadata.scoped("general.sampling")
    # They are stored as float32; rounding gives back the 0.95 that the author wrote.
    values = {name: round(declared.number(key), 6) for name, key in _SAMPLING_KEYS.items() if key in declared}
    if "top_k" in declared:
        values["top_k"] = max(0, declared.integer("top_k"))
    return values


def _card(table: dict[str, Any]) -> Card:
    source = Source(**table.pop("source"))
    row_costs = {target: RowCosts(**fit) for target, fit in table.pop("row_costs", {}).items()}
    return Card(**table, source=source, row_costs=row_costs)
