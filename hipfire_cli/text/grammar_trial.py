"""The child process that tries a grammar before hipfire compiles it.

llguidance holds Python's lock while it compiles, and recurses as deep as a grammar is nested. So a grammar
could stall every request, or end the process. Here it costs only this one.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from hipfire_cli.system.child import Channel, answer_within

_MOST_ITEMS = 8192  # in a row of the parser, where an optional property takes four
_STACK_BYTES = 2 << 20  # well under that of the threads that will use the grammar
_TRIED_BYTES = 32


def new_matcher(trie: LLTokenizer, source: str) -> LLMatcher:
    limits = LLParserLimits(max_items_in_row=_MOST_ITEMS, verbose_errors=False)
    matcher = LLMatcher(trie, source, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # Some limits show only now.
    return matcher


class _Bytes(SimpleNamespace):
    def __call__(self, data: bytes) -> list[int]:
        return [self.of_byte[byte] for byte in data if byte in self.of_byte]


@lru_cache(1)
def _trie(size: int, kept: tuple[tuple[int, bytes], ...], stop: int) -> LLTokenizer:
    """The model's vocabulary with only its single bytes and special tokens, which is quick to build."""
    tokens = [b""] * size
    for token, data in kept:
        tokens[token] = data
    of_byte = {data[0]: token for token, data in kept if len(data) == 1}
    return LLTokenizer(
        TokenizerWrapper(_Bytes(tokens=tokens, eos_token_id=stop, bos_token_id=None, of_byte=of_byte))
    )


def _try(source: str, vocabulary: Any) -> tuple[str, float]:
    """The fault that compiling or a random start of a reply shows, and the seconds that compiling took."""
    trie, began = _trie(*vocabulary), time.thread_time()
    matcher, choices = new_matcher(trie, source), random.Random(0)
    seconds, fault = time.thread_time() - began, matcher.get_error()
    for _ in range(0 if fault else _TRIED_BYTES):
        mask = matcher.compute_bitmask()
        allowed = [
            token for token, data in vocabulary[1] if len(data) == 1 and mask[token >> 3] >> (token & 7) & 1
        ]
        if matcher.is_error() or not allowed:
            # A dead end may be this vocabulary's alone, but a limit is the grammar's.
            return matcher.get_error() if "TooComplex" in matcher.stop_reason() else "", seconds
        matcher.consume_token(choices.choice(allowed))
    return fault, seconds


def serve(channel: Channel, *limits: Any) -> None:
    threading.stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)
    answer_within(channel, lambda request: thread.submit(_try, *request).result(), *limits)
