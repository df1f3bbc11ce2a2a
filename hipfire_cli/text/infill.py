"""Filling in the middle: a prompt with the text on both sides of a gap, between the model's own tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from hipfire_cli.errors import UsageError
from hipfire_cli.text.tokenizer import Tokenizer, check_unicode

_ROLES = ("prefix", "suffix", "middle")
_FORMS = "<|fim_{}|> <fim_{}> <fim-{}> <|code_{}|> <|{}|> <|plamo:fim_{}|>"
_DEEPSEEK = {"prefix": "begin", "suffix": "hole", "middle": "end"}
# How models spell each of these tokens, for a file that does not give its id.
_SPELLINGS = {
    **{
        role: [
            *(form.format(role) for form in _FORMS.split()),
            *(f"{space}<{role[:3].upper()}>" for space in ("", "\u2581")),
            f"<\uff5cfim\u2581{_DEEPSEEK[role]}\uff5c>",
            f"[{role.upper()}]",
        ]
        for role in _ROLES
    },
    "repository": ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<repo_name>"],
    "file": ["<|file_sep|>", "<file_sep>", "<|plamo:file_separator|>"],
}


@dataclass(frozen=True)
class Infill:
    """The text around a gap, and the names and texts of other `files` that may help to fill it."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()

    @property
    def text(self) -> str:
        return "".join([*(name + text for name, text in self.files), self.prefix, self.suffix])


class InfillFormat:
    """A model's tokens for a gap. Every text around them stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        spelt = {role: tokenizer.find(spellings) for role, spellings in _SPELLINGS.items()}
        self._ids = {role: id_ for role, id_ in spelt.items() if id_ is not None} | dict(
            tokenizer.vocabulary.infill_ids
        )

    def encode(self, infill: Infill, add_bos: bool | None) -> list[int]:
        tokenizer, ids = self._tokenizer, self._ids
        if not ids.keys() >= {*_ROLES}:
            raise UsageError(
                "This model cannot fill in the middle: its vocabulary has no tokens for a prefix, a suffix "
                "and a middle. Use one that was trained for that, such as one of Qwen's coders."
            )
        check_unicode(infill.text)

        def plain(text: str) -> list[int]:
            return tokenizer.encode_within(text, ())

        prefix = [ids["prefix"], *tokenizer.encode_marked(infill.prefix, False)]
        suffix = [ids["suffix"], *plain(infill.suffix)]
        # Mistral's models were trained with the suffix first, and to go straight on from the prefix.
        is_mistral = tokenizer.vocabulary.tokens[ids["prefix"]] == "[PREFIX]"
        gap = suffix + prefix if is_mistral else [*prefix, *suffix, ids["middle"]]
        context: list[int] = []
        if infill.files and "file" in ids:
            context += [ids["repository"], *plain("project\n")] if "repository" in ids else []
            for name, text in (*infill.files, ("current", "")):
                context += [ids["file"], *plain(f"{name}\n{text}")]
        elif infill.files:
            context += plain("".join(f"{name}\n{text}\n\n" for name, text in infill.files))
        return tokenizer.encode_marked("", add_bos) + context + gap
