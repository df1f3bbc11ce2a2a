"""Prompts of the kind that the built-in model was trained on."""

import json
from itertools import product

VERBS = (
    "close",
    "read",
    "write",
    "copy",
    "get",
    "set",
    "parse",
    "format",
    "find",
    "add",
    "remove",
    "check",
    "load",
    "send",
    "make",
    "run",
)
NOUNS = (
    "file",
    "list",
    "name",
    "value",
    "path",
    "line",
    "string",
    "object",
    "key",
    "item",
    "header",
    "module",
)


def write_prompts(path, count):
    pairs = sorted(
        product(VERBS, NOUNS), key=lambda pair: (VERBS.index(pair[0]) + NOUNS.index(pair[1])) % len(NOUNS)
    )
    lines = (
        {"prompt": f"Write {verb}_{noun}: {verb.capitalize()} the {noun}.", "seed": seed}
        for seed, (verb, noun) in enumerate(pairs[:count])
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path
