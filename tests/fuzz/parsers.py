"""Feed hipfire's own parsers random input: replies in every format, requests of every API, and GGUF headers.

    python -m tests.fuzz.parsers SECONDS [FIRST_SEED]

prints each case that crashed, got a 500 or depended on where it was cut. A case that hangs ends the run.
"""

import copy
import faulthandler
import itertools
import json
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from hipfire_cli.engine import Engine, Options
from hipfire_cli.errors import HipfireError
from hipfire_cli.request.chat_request import FIELDS, without_surrogates
from hipfire_cli.settings import Settings
from hipfire_cli.text.tokenizer import Tokenizer
from hipfire_cli.weights.gguf_file import open_gguf
from tests.server import test_agents as agents
from tests.support.markups import MARKUPS, write_speaking_model
from tests.support.servers import CHAT, COMPLETIONS, serving, user
from tests.text import test_formats as formats

MOST_SECONDS = 60  # for one case
MARKS = sorted({token for markup in MARKUPS.values() for token in markup.tokens})
MARKS += [*"{}[]()<>,:=\"'\\\n ", "```", "call:note", "<function=note>", "<parameter=text>", "</parameter>"]
MARKS += [
    "</function>",
    '"name": ',
    '"arguments": ',
    '"note"',
    "\\u",
    "\\ud83d",
    "1e999",
    "-",
    "null",
    "9" * 5000,
]
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    0.5,
    1e308,
    10**30,
    "",
    " ",
    "a",
    "\ud800",
    "\0",
    "<|im_start|>",
    "#",
]
VALUES += [[], {}, [[]], [{}], [None], ["a"], [1], {"a": None}, {"type": []}, {"$ref": "#"}, {"type": "text"}]
VALUES += [
    "object",
    "string",
    "function",
    "tool",
    "assistant",
    "system",
    "required",
    "tool_result",
    "namespace",
]
KEYS = [*sorted(FIELDS), "type", "role", "content", "name", "id", "text", "source", "n", "stream", "echo"]
KEYS += [
    "$ref",
    "$defs",
    "oneOf",
    "anyOf",
    "allOf",
    "enum",
    "const",
    "properties",
    "required",
    "items",
    "strict",
]
KEYS += ["additionalProperties", "format", "propertyNames", "description", "tool_calls", "namespace", "tool"]
SCHEMAS = [
    formats.NOTE,
    {"properties": formats.KINDS},
    {"oneOf": formats.TAGGED},
    {"allOf": [formats.A, formats.B]},
]
SCHEMAS += [{"properties": {"to": {"$ref": "#/$defs/P"}}, "$defs": {"P": formats.PLACE}}]


def mutated(rng, value):
    """A copy of some JSON with a few parts replaced, added or removed."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
        nodes = [value]
        for node in nodes:
            inner = node.values() if isinstance(node, dict) else node
            nodes += [each for each in inner if isinstance(each, dict | list)]
        node, new = rng.choice(nodes), copy.deepcopy(rng.choice(VALUES if rng.random() < 0.8 else nodes))
        if node and rng.random() < 0.7:
            place = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            node.pop(place) if rng.random() < 0.25 else node.__setitem__(place, new)
        else:
            node.append(new) if isinstance(node, list) else node.__setitem__(rng.choice(KEYS), new)
    return value


def try_reply(rng, _):
    form, offered = (
        rng.choice(list(MARKUPS)),
        formats.tools(without_surrogates(mutated(rng, rng.choice(SCHEMAS)))),
    )
    call = formats.called(
        ("a", "note", formats.random_arguments(rng)), content="So.", reasoning_content="Hm."
    )
    text = formats.written(form, call, tools=formats.tools())
    for _ in range(rng.randrange(5)):
        at = rng.randrange(len(text) + 1)
        text = (
            text[:at]
            + "".join(rng.choices(MARKS, k=rng.randrange(3)))
            + text[at + rng.choice([0, 0, 1, 9]) :]
        )
    formats.read(form, text, whole_calls=False, tools=offered, stop=rng.choice([(), ("\n\n", "}x")]))


def try_request(rng, server):
    path, schema = rng.choice([CHAT, agents.MESSAGES, agents.RESPONSES]), rng.choice(SCHEMAS)
    history = [*user(agents.parts(path, "a", "b")), *agents.calls(path, "a", "b")]
    history += agents.results(path, b=[agents.IMAGES[path]], a="one")
    sent = agents.body(path, history, schema, required=rng.random() < 0.4, stream=rng.random() < 0.3)
    if rng.random() < 0.3:
        path, sent = rng.choice(
            [
                (COMPLETIONS, {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1, "json_schema": schema}),
                (CHAT, {"messages": user("a"), "response_format": {"type": "json_object", "schema": schema}}),
                ("/tokenize", {"content": "a", "with_pieces": True}),
                ("/detokenize", {"tokens": [1, 2]}),
                ("/v1/messages/count_tokens", agents.body(agents.MESSAGES, user("a"), schema)),
            ]
        )
    served = server(rng.choice(["qwen xml", "gemma", "mistral list"]))
    sent = mutated(rng, sent) | {"max_tokens": 6}
    connection = served.send(path, sent)
    response = connection.getresponse()
    data = response.read()
    connection.close()
    assert response.status in (200, 400) and b"bug in hipfire" not in data, (path, sent, data[-300:])


def try_header(rng, server):
    sound = server("gemma").path
    data, damaged = bytearray(sound.read_bytes()), sound.with_name("damaged.gguf")
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(rng.choice([64, 1024, 16384]))
        new = rng.choice([rng.randbytes(1), b"\0" * 4, b"\xff" * 8, rng.randrange(14).to_bytes(4, "little")])
        data[at : at + len(new)] = new
    damaged.unlink(missing_ok=True)
    damaged.write_bytes(data[: rng.randrange(16384)] if rng.random() < 0.1 else data)
    with suppress(HipfireError):
        Tokenizer.from_metadata(open_gguf(damaged).metadata).encode("a b")


@contextmanager
def servers():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

        @cache
        def server(form):
            path = write_speaking_model(home / f"{form}.gguf", MARKUPS[form], ["Yes."])
            engine = stack.enter_context(
                Engine(path, device="cpu", threads=1, context=2048, settings=Settings(home=home))
            )
            served = stack.enter_context(serving(engine, defaults=Options(reuse_prefix=True, spec="off")))
            served.path = path
            return served

        yield server


def run(seeds):
    """Yields each case's seed, its kind, and the traceback if it failed."""
    with servers() as server:
        for seed in seeds:
            rng = random.Random(seed)
            case = rng.choice([try_reply, try_reply, try_request, try_request, try_header])
            try:
                case(rng, server)
                yield seed, case.__name__, None
            except Exception:
                yield seed, case.__name__, traceback.format_exc()[-1500:]


if __name__ == "__main__":
    end, first, counts = time.monotonic() + float(sys.argv[1]), int((sys.argv[2:] or [0])[0]), Counter()
    for seed, kind, fault in run(
        itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first))
    ):
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        counts["failed" if fault else kind] += 1
        if fault:
            print(seed, fault)
    print(json.dumps(counts))
    sys.exit(bool(counts["failed"]))
