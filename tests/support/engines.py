"""Engines and requests for the tests that run the built-in model."""

import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from hipfire_cli.engine import Engine, Options
from hipfire_cli.settings import Settings
from tests.support.accuracy import golden_ids

CLOSE = "Write close: Close the file."
GREEDY = Options(temperature=0, think=False)
LONG = replace(GREEDY, ignore_eos=True, max_tokens=140)  # Past the sparse attention's budget.
PENALIZED = replace(LONG, repeat_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.1, penalty_window=24)


@contextmanager
def shared_engines(home):
    """Gives a function that opens each engine once. Keywords beyond its own are settings."""
    engines = {}
    with ExitStack() as stack:

        def open_(model="flash-next:tiny", device="cpu", draft=None, context=1024, parallel=1, **switches):
            key = (model, device, draft, context, parallel, *switches.items())
            if key not in engines:
                settings = Settings(home=home, **switches)
                engine = Engine(
                    model, device=device, draft=draft, context=context, parallel=parallel, settings=settings
                )
                engines[key] = stack.enter_context(engine)
            return engines[key]

        yield open_


def answer(engine, options=GREEDY, prompt=CLOSE, **changes):
    return engine.generate(prompt, replace(options, **changes)).result()


def catch_up(engine):
    """As an idle server does. Returns how many steps it took."""
    return sum(1 for _ in iter(engine.catch_up, False)) + 1


def bits(result):
    """Of a request with `logprobs`. Its floats are equal only if their bytes are."""
    assert result.logprobs
    return result.token_ids, result.logprobs


def code(engine, tokens):
    """About that many of the built-in model's tokens."""
    tokenizer = engine.loaded.tokenizer
    ids = [token for token in golden_ids().tolist() if token not in tokenizer._added.values()]
    return tokenizer.decode(itertools.islice(itertools.cycle(ids), tokens))
