"""The ways in which a text is cut into words before their letters are merged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import regex

from hipfire_cli.text.vocabulary import GEMMA, SENTENCEPIECE


@dataclass(frozen=True)
class PreTokenizer:
    """Cuts text into words. Each of `patterns` splits the pieces of the one before, and drops nothing."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False
    nfc: bool = False  # accents are composed first
    in_characters: bool = False  # merged as such, with a mark for a space, and not as bytes

    def words(self, text: str) -> Iterator[str]:
        pieces: Iterator[str] = iter([text])
        for pattern in self.patterns:
            pieces = matches(regex.compile(pattern), pieces)
        return pieces


def matches(pattern: "regex.Pattern[str]", texts: Iterable[str]) -> Iterator[str]:
    return (match[0] for text in texts for match in pattern.finditer(text))


def _gpt4_style(letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _isolating(*patterns: str) -> PreTokenizer:
    """Cuts a text into words: each match, and whatever lies between two."""
    return PreTokenizer(tuple(rf"{pattern}|(?s:.+?)(?={pattern}|\Z)" for pattern in patterns))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SINGLE_DIGITS = r"\p{N}|\P{N}+"

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_LETTERS = (
    r"A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    r"\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-"
    r"\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    r"\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59"
    r"\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3"
    r"\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d"
    r"\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00"
    r"-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    r"\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    r"\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-"
    r"\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_MARKS = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_THREE_DIGITS = PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}{1,3}"),))
_ONE_DIGIT = PreTokenizer((_gpt4_style(r"\p{L}", r"\p{N}"),))
_LINES = PreTokenizer((r"[^\n]+|\n+",), in_characters=True)

# By the names in `tokenizer.ggml.pre`.
_BY_NAMES = {
    "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum modern-bert exaone4 mpt olmo "
    "jais trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_SINGLE_DIGITS, _GPT2)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": replace(
        _THREE_DIGITS, whole_words_first=True, adds_bos=True
    ),
    "glm4 glm5": replace(_THREE_DIGITS, whole_words_first=True),
    "dbrx smaug-bpe chatglm-bpe": _THREE_DIGITS,
    "qwen2 deepseek-r1-qwen": replace(_ONE_DIGIT, nfc=True),
    "kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": _ONE_DIGIT,
    "qwen35": PreTokenizer((_gpt4_style(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "tekken pixtral nemotron-3.5-embed": PreTokenizer((_TEKKEN,), whole_words_first=True, adds_bos=True),
    "deepseek-coder": _isolating(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
    "deepseek-llm": _isolating(
        r"[\r\n]", rf"\s?[{_DEEPSEEK_LETTERS}]+", rf"\s?{_DEEPSEEK_MARKS}", r"(?<!\s)\s++\Z", _CJK, r"\p{N}+"
    ),
    GEMMA: replace(_LINES, adds_bos=True),
    "granite-embed-multi-311m": _LINES,
    SENTENCEPIECE: PreTokenizer((r"(?s).+",), adds_bos=True, in_characters=True),
}
PRE_TOKENIZERS = {name: found for names, found in _BY_NAMES.items() for name in names.split()}
