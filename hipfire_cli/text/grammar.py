"""Compiles JSON schemas, grammars and regular expressions for a tokenizer, by llguidance."""

import hashlib
import json
import math
import re
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hipfire_cli.errors import ModelError, UsageError
from hipfire_cli.system.child import ChildEnded, Sandbox
from hipfire_cli.text.schemas import simplified
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.text.vocabulary import TokenKind

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_CHARACTERS = 1 << 18
_MOST_SECONDS, _MOST_MEMORY = 0.5, 1 << 30  # to compile one, since other requests wait meanwhile
_TRIALS = Sandbox("hipfire_cli.text.grammar_trial:serve", _MOST_MEMORY, 4 * _MOST_SECONDS)
_MOST_REMEMBERED = 1024
_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can spell
# On one line, as `json.dumps` writes it. Free white space would let a model write it without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: object, *, strict: bool = True) -> str:
    """The Lark rule for a JSON schema. One that is not `strict` is enforced as far as can be."""
    plain = simplified(schema if isinstance(schema, Mapping) else {})
    own = plain.get("x-guidance")
    options = (
        _JSON_LAYOUT
        | (own if isinstance(own, dict) else {})
        | {"lenient": not strict, "coerce_one_of": not strict}
    )
    return f"%json {json.dumps(plain | {'x-guidance': options})}"


class GrammarError(UsageError):
    """A constraint cannot be enforced. `name` is the option that holds it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        nouns = {"json_schema": "JSON schema", "regex": "regular expression", "tools": "schema of a tool"}
        return f"The {nouns.get(self.name, self.name)} cannot be enforced: {self.cause}"


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. Its matchers share one lexer, and so run one at a time."""

    trie: "LLTokenizer"
    source: str
    start: "LLMatcher"

    def matcher(self) -> "LLMatcher":
        return self.start.deep_copy()

    def recompiled(self) -> "Grammar":
        """A copy with a lexer of its own, for another thread."""
        from hipfire_cli.text.grammar_trial import new_matcher

        return replace(self, start=new_matcher(self.trie, self.source))


class Grammars:
    """Compiles grammars for one tokenizer. They can spell `call_tokens`, but no other control token.

    The token trie takes up to a second to build, so that waits for the first grammar.
    """

    def __init__(self, tokenizer: Tokenizer, call_tokens: Container[str] = ()) -> None:
        self._tokenizer, self._call_tokens, self._lock = tokenizer, call_tokens, threading.Lock()
        self._built: LLTokenizer | None = None
        self._few_tokens: object = None  # for a trial
        self._tried: set[bytes] = set()

    def for_json(self, schema: object) -> Grammar:
        if schema is False:
            raise GrammarError("json_schema", "nothing fits it")
        _checked("json_schema", json.dumps(schema))
        return self._compile("json_schema", f"start: {json_rule(schema)}")

    def for_regex(self, pattern: str) -> Grammar:
        from llguidance import regex_to_lark

        return self._compile("regex", f"start: /{regex_to_lark(_checked('regex', pattern))}/")

    def for_grammar(self, text: str) -> Grammar:
        """Compiles Lark, or llama.cpp's GBNF."""
        from llguidance import grammar_from

        try:
            return self._compile("grammar", grammar_from("grammar", _checked("grammar", text)))
        except ValueError as error:
            raise GrammarError("grammar", _brief(str(error))) from None

    def for_tools(self, write: Callable[..., str], answer: object) -> Grammar:
        """Compiles what `write` gives, which is a chat format's `grammar` for some tools."""
        if answer is not None:
            self.for_json(answer)  # so that its faults are named as its own
        try:
            return self._compile("tools", write(answer))
        except GrammarError:
            return self._compile("tools", write(answer, strict_only=True))

    def _compile(self, name: str, source: str) -> Grammar:
        from hipfire_cli.text.grammar_trial import new_matcher

        trie = self._trie()
        self._try(name, _checked(name, source))
        matcher = new_matcher(trie, source)
        if matcher.is_error():
            raise GrammarError(name, _brief(matcher.get_error()))
        return Grammar(trie, source, matcher)

    def _try(self, name: str, source: str) -> None:
        """Refuses a grammar that would crash or stall this process. An agent's is tried only once."""
        if (digest := hashlib.sha256(source.encode(errors="replace")).digest()) in self._tried:
            return
        try:
            fault, seconds = _TRIALS.ask((source, self._few_tokens))
        except (ChildEnded, MemoryError) as end:
            if not getattr(end, "out_of_time", False):
                limit = f"is nested too deeply, or needs over {_MOST_MEMORY >> 20:,} MiB"
                raise GrammarError(name, f"it {limit}") from None
            fault, seconds = "", math.inf
        if fault or seconds > _MOST_SECONDS:
            raise GrammarError(name, _brief(fault) or f"it is too large to compile within {_MOST_SECONDS} s")
        if len(self._tried) > _MOST_REMEMBERED:
            self._tried.clear()
        self._tried.add(digest)

    def _trie(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.stop_ids:
            raise ModelError("This model has no stop token, so a constrained reply could never end.")
        with self._lock:
            if not self._built:
                adapter = _Adapter(self._tokenizer, self._call_tokens)
                kept = [each for each in enumerate(adapter.tokens) if each[1][:1] in (each[1], _SPECIAL)]
                self._few_tokens = len(adapter.tokens), tuple(kept), adapter.eos_token_id
                self._built = LLTokenizer(
                    TokenizerWrapper(adapter), eos_token=sorted(self._tokenizer.stop_ids)
                )
        return self._built


class _Adapter:
    """A tokenizer as llguidance takes it. Control tokens are special; other added ones are text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, call_tokens: Container[str]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(tokenizer.stop_ids)
        self.tokens = list(self._spellings(call_tokens))
        self._literal = [
            spelling
            for spelling in tokenizer.markup
            if not self.tokens[tokenizer.id_of(spelling)].startswith(_SPECIAL)
        ]
        self._of_byte = {data: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def _spellings(self, call_tokens: Container[str]) -> Iterator[bytes]:
        tokenizer = self._tokenizer
        for token, kind in enumerate(tokenizer.vocabulary.kinds):
            data = tokenizer.token_bytes(token)
            is_control = kind == TokenKind.CONTROL and data.decode() not in call_tokens
            special = is_control or token in tokenizer.stop_ids or not data
            yield _SPECIAL + (data or b"<[%d]>" % token) if special else data

    def __call__(self, data: bytes) -> list[int]:
        """Tokenises text that a grammar forces. It must keep its bytes, which normalising may prevent."""
        ids = self._tokenizer.encode_within(data.decode(errors="replace"), self._literal)
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [
            self._of_byte[byte] for at in range(len(data)) if (byte := data[at : at + 1]) in self._of_byte
        ]


def check_size(name: str, characters: int) -> None:
    if characters > (most := MOST_CHARACTERS * (4 if name == "tools" else 1)):
        raise GrammarError(name, f"it is too large, with over {most:,} characters")


def _checked(name: str, text: str) -> str:
    check_size(name, len(text))
    return text


def _brief(error: str) -> str:
    """llguidance's message without its excerpt of the grammar, which is ours more than the user's."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*((\d+ )?\s*\||\^+\s*$)", line)]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(lines))[:300]
