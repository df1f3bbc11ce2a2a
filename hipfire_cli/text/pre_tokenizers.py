"""How each family cuts text into words before merging, by its name in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

import regex


@dataclass(frozen=True)
class PreTokenizer:
    """Each of `patterns` cuts the pieces that the one before it left. Every one matches any character."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False

    def words(self, text: str) -> list[str]:
        pieces = [text]
        for pattern in map(regex.compile, self.patterns):
            pieces = [word for piece in pieces for word in pattern.findall(piece)]
        return pieces


def _gpt4_style(letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS = r"\p{N}|\P{N}+"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "llama-bpe": PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}{1,3}"),), whole_words_first=True, adds_bos=True),
    "qwen2": PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}"),)),
    "qwen35": PreTokenizer((_gpt4_style(r"\p{L}\p{M}", r"\p{N}"),)),
    "smollm": PreTokenizer((_SINGLE_DIGITS, _GPT2)),
}
