"""Model cards, and the names of models: `CARD[:quant]`, `owner/repo[@revision][:quant]`, or a URL.

A card is a TOML file in `models/`, or in `cards/` under hipfire's home. It has
a model's source, load flags, sampling defaults and published timings.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.settings import LOAD_FLAGS

if TYPE_CHECKING:  # Every `run` asks whether its prompt names a model, and must not wait for NumPy.
    from hipfire_cli.weights.gguf_file import GgufModel
    from hipfire_cli.weights.gguf_header import Metadata

MAIN = "main"
QUANT = r"(?:UD-)?(?:[IT]?Q|B?F|MXFP|NVFP)\d\w*"

_PACKAGE = Path(__file__).parents[1]
MODELS_FOLDER = _PACKAGE / "_models" if (_PACKAGE / "_models").is_dir() else _PACKAGE.parent / "models"

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}
_CARD_SAMPLING = {*_SAMPLING_KEYS, "top_k", "presence_penalty", "frequency_penalty", "penalty_window"}
_NO_OTHER_FIELDS = {"extra": "forbid"}
_WHOLE_CONTEXT = 1 << 24

_OWNER_AND_REPO = r"\w[\w.-]*/\w[\w.-]*"
_REPOSITORY = re.compile(
    rf"(hf://|(https://)?(hf|huggingface)\.co/)?(?P<repository>{_OWNER_AND_REPO})"
    r"(@(?P<revision>refs/\w+/[\w.-]+|[\w.%+-]+))?(:(?P<quant>[\w.-]+))?"
)
_ADDRESS = re.compile(r"(hf://|https?://|(hf|huggingface)\.co/)\S+")
_REVISION = re.compile(r"\w[\w.+-]{0,199}(/\w[\w.+-]{0,199}){0,7}")  # it becomes a path under refs/


@dataclass(frozen=True)
class ModelSource:
    """Either a `file` that ships beside the cards, or a `repository` on huggingface.co."""

    __pydantic_config__ = _NO_OTHER_FIELDS

    file: str | None = None
    repository: str | None = None
    quant: str | None = None
    former_quants: Sequence[str] = ()  # what the name used to fetch, and still finds
    revision: str = MAIN  # a branch, a tag or a commit
    path: str = ""  # a file or folder in the repository
    sidecar: str | None = None  # the repository whose MTP sidecar serves if the model comes with no head


@dataclass(frozen=True)
class RowCosts:
    """A linear fit of decode time: n rows take base_ms + per_row_ms * (n - 1), drafting included."""

    base_ms: float
    per_row_ms: float


@dataclass(frozen=True)
class Card:
    """A named model. Its sampling tables are keyed like the flags: `temperature`, `top_k` and so on."""

    __pydantic_config__ = _NO_OTHER_FIELDS

    name: str
    description: str
    architecture: str
    source: ModelSource
    like: str | None = None  # another upload of the same model, whose card fills the gaps in this one
    general_name: str | None = None  # if set, the card fits only files with this `general.name`
    max_tokens: int | None = None
    sampling: Mapping[str, int | float] = field(default_factory=dict)
    thinking_sampling: Mapping[str, int | float] = field(default_factory=dict)
    row_costs: Mapping[str, RowCosts] = field(default_factory=dict)  # by gfx target
    drafters: Mapping[str, str] = field(default_factory=dict)  # published ones, by their `--spec`
    load: Mapping[str, Any] = field(default_factory=dict)  # the load flags among its keys
    path: Path | None = None  # of a user's own card

    def sampling_defaults(self, thinking: bool) -> Mapping[str, float]:
        return self.thinking_sampling if thinking and self.thinking_sampling else self.sampling


@cache
def _built_in_tables() -> dict[str, dict[str, Any]]:
    read = (tomllib.loads(path.read_text(encoding="utf-8")) for path in MODELS_FOLDER.glob("*.toml"))
    return {table["name"]: table for table in read}


@cache
def _built_in_cards() -> Mapping[str, Card]:
    tables = _built_in_tables()
    return {
        name: _card(tables.get(tables[name].get("like", ""), {}) | tables[name]) for name in sorted(tables)
    }


def _card_name(text: str) -> str:
    """A name in lower case, unless a built-in card spells it otherwise."""
    return next((name for name in _built_in_tables() if name.lower() == text.lower()), text.lower())


def cards(home: Path | None = None) -> Mapping[str, Card]:
    """Every sound card, by name. With a `home`, the user's own too, which win."""
    own = {name: card for name, card in _user_cards(home).items() if isinstance(card, Card)}
    return {**_built_in_cards(), **own}


def faulty_cards(home: Path | None) -> Mapping[str, ModelError]:
    """What is wrong with each of the user's other cards, by name. Only its own model fails for it."""
    return {name: fault for name, fault in _user_cards(home).items() if isinstance(fault, ModelError)}


def _user_cards(home: Path | None) -> dict[str, Card | ModelError]:
    found: dict[str, Card | ModelError] = {}
    for path in user_card_files(home) if home else ():
        name = _card_name(path.stem)
        try:
            table = _read_table(path)
            name = table["name"] = _card_name(str(table.get("name", name)))
            if name in found:
                raise ModelError(f"{path}: another card in that folder is named {name} too")
            found[name] = _user_card(path, table)
        except ModelError as fault:
            found[name] = fault
        except (OSError, RuntimeError, UsageError, ValueError) as error:
            found[name] = ModelError(f"{path} is not a card: {error}")
    return found


def user_card_files(home: Path) -> list[Path]:
    return sorted((home / "cards").glob("[!.]*.toml"))


def _read_table(path: Path) -> dict[str, Any]:
    from hipfire_cli.text.prompt_file import decode_prompt

    if not path.is_file():  # Opening a pipe would block.
        raise ValueError("it is not a regular file")
    return tomllib.loads(decode_prompt(path.read_bytes(), str(path), lambda _: None))


def _user_card(path: Path, table: dict[str, Any]) -> Card:
    """A checked card. It takes what it leaves out from the built-in one that it is `like`, or is named as."""
    from pydantic import TypeAdapter, ValidationError

    if (like := str(table.get("like", table["name"]))) not in _built_in_tables() and "like" in table:
        raise ValueError(f"it is like {like!r:.40}, which is not a built-in card")
    built_in = _built_in_tables().get(like, {})
    base = _built_in_tables().get(built_in.get("like", ""), {}) | built_in
    table = {"description": "", "architecture": "", "source": {}} | base | table
    if "load" in table:
        raise ValueError("load flags are keys of their own, not a table")
    flags = {name: table.pop(name) for name in (*LOAD_FLAGS, "parallel") if name in table and name != "model"}
    try:
        card = TypeAdapter(Card).validate_python(table)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = (
            "is not a field"
            if fault["type"] == "unexpected_keyword_argument"
            else fault["msg"].removeprefix("Input ")
        )
        raise ModelError(f"{path}: {'.'.join(map(str, fault['loc']))} {cause}") from None
    if unknown := sorted({*card.sampling, *card.thinking_sampling} - _CARD_SAMPLING):
        raise ModelError(
            f"{path}: {unknown[0]} is not a sampling setting. Use {', '.join(sorted(_CARD_SAMPLING))}"
        )
    if bool(card.source.file) == bool(card.source.repository):
        raise ModelError(f"{path}: its [source] needs a file or a repository, and not both")
    if card.source.repository and not _REPOSITORY.fullmatch(
        f"{card.source.repository}@{card.source.revision}"
    ):
        raise ModelError(f"{path}: its repository must be owner/repo")
    if card.source.sidecar is not None and not re.fullmatch(_OWNER_AND_REPO, card.source.sidecar):
        raise ModelError(f"{path}: its sidecar must be owner/repo. The key `draft` names a file")
    if card.source.file and table["source"] is not base.get("source"):
        file = path.parent.absolute() / os.path.expanduser(card.source.file)  # noqa: PTH111 - it must not raise
        file.resolve()  # Every model's path is compared with it, so it must fail here if it can.
        card = replace(card, source=replace(card.source, file=str(file)))
    for name in flags.keys() & {"draft", "chat_template_file", "cache_dir"}:
        beside = path.parent.absolute() / os.path.expanduser(str(flags[name]))  # noqa: PTH111
        flags[name] = beside if name != "draft" or os.path.lexists(beside) else flags[name]
    if isinstance(tower := flags.get("mmproj"), str) and tower.lower() not in ("", "off"):
        flags["mmproj"] = path.parent.absolute() / os.path.expanduser(tower)  # noqa: PTH111
    return replace(card, path=path, load=flags)


def card_for(model: "GgufModel", home: Path | None = None) -> Card | None:
    """The model's own card if it has one, else that of its architecture."""
    known = cards(home).values()
    family = [card for card in known if card.architecture == model.architecture and not card.like]
    by_name = {card.general_name: card for card in family}
    files = {Path(card.source.file).resolve(): card for card in known if card.path and card.source.file}
    return (
        files.get(model.path.resolve())
        or by_name.get(model.metadata.string("general.name", ""))
        or by_name.get(None)
    )


def file_sampling(metadata: "Metadata") -> dict[str, float]:
    """The file's own `general.sampling.*`, keyed like a card's tables."""
    declared = metadata.scoped("general.sampling")
    # They are stored as float32; rounding gives back the 0.95 that the author wrote.
    values = {name: round(declared.number(key), 6) for name, key in _SAMPLING_KEYS.items() if key in declared}
    if "top_k" in declared:
        values["top_k"] = max(0, declared.integer("top_k"))
    if "penalty_last_n" in declared:
        window = declared.integer("penalty_last_n")
        values["penalty_window"] = _WHOLE_CONTEXT if window == -1 else min(window, _WHOLE_CONTEXT)
    return values


def unsupported_sampling(metadata: "Metadata") -> list[str]:
    """What the file's `general.sampling.*` turns on, and no option stands for."""
    declared = metadata.scoped("general.sampling")
    keys = ("mirostat", "xtc_probability", "sequence")
    values = {key: str(declared.value(key)) for key in keys if key in declared}
    return [f"{key} = {value:.80}" for key, value in values.items() if value not in ("", "0", "0.0")]


def _card(table: dict[str, Any]) -> Card:
    table = dict(table)
    source = ModelSource(**table.pop("source"))
    row_costs = {target: RowCosts(**fit) for target, fit in table.pop("row_costs", {}).items()}
    return Card(**table, source=source, row_costs=row_costs)


@dataclass(frozen=True)
class ModelName:
    """A parsed name, and where its model comes from."""

    name: str
    source: ModelSource
    card: Card | None = None


def parse_name(text: str, home: Path | None = None) -> ModelName | None:
    """The model that `text` names, if any. The name of a faulty card raises its fault."""
    own = _user_cards(home)
    known = {**_built_in_cards(), **own}
    name, _, quant = text.rpartition(":")
    whole, base = _card_name(text), own.get(_card_name(name))
    # A user's card for a repository covers its other quants, even those that have a built-in card.
    covered = whole not in own and isinstance(base, Card) and base.source.repository
    has_quant = (whole not in known or covered) and re.fullmatch(QUANT, quant, re.IGNORECASE)
    card = known.get(_card_name(name) if has_quant else whole)
    if isinstance(card, ModelError):
        raise card
    if card and not has_quant:
        return ModelName(card.name, card.source, card)
    if card and card.source.repository:
        return ModelName(
            f"{card.name}:{quant}", ModelSource(repository=card.source.repository, quant=quant), card
        )
    match = _REPOSITORY.fullmatch(text)
    source = None
    if match and not match["repository"].lower().endswith(".gguf"):
        revision = unquote(match["revision"] or MAIN)
        source = ModelSource(repository=match["repository"], quant=match["quant"], revision=revision)
    elif _ADDRESS.fullmatch(text):
        source = _source_at(text)
    return ModelName(text, source) if source and _REVISION.fullmatch(source.revision) else None


def _source_at(address: str) -> ModelSource | None:
    """The source at an `hf://` address, or at the URL of a repository's page, folder or file."""
    from huggingface_hub import constants, parse_hf_uri

    try:
        uri = parse_hf_uri(address, endpoint=constants.ENDPOINT)
    except ValueError:
        return None
    if uri.type != "model":
        return None
    names_checkpoint = uri.path_in_repo.endswith((".safetensors", ".json"))
    path = "" if names_checkpoint else uri.path_in_repo.rstrip("/")
    return ModelSource(repository=uri.id, revision=uri.revision or MAIN, path=path)


def unknown_name(text: str, home: Path, *, takes_paths: bool = False) -> ModelError:
    if _ADDRESS.fullmatch(text):
        return ModelError(
            f"{text} is not the address of a model's repository, folder or file on the Hugging Face hub. "
            "Download any other file yourself, and pass its path with -m"
        )
    nearest = difflib.get_close_matches(text.lower(), cards(home), n=1)
    hint = f"Did you mean {nearest[0]}? " if nearest else ""
    fault, paths = ("neither a file nor", "a GGUF path, ") if takes_paths else ("not", "")
    return ModelError(
        f"{text!r} is {fault} a known model. {hint}"
        f"Use {paths}owner/repo[:quant], or one of {', '.join(cards(home))}"
    )


def card_of(repository: str) -> Card | None:
    return next((card for card in cards().values() if card.source.repository == repository), None)
