"""JSON schemas of every kind that a constraint must enforce."""

import json
from dataclasses import replace

import jsonschema


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(outer=record(inner=record(on={"type": "boolean"}), n=DIGIT)),
    {"enum": ["red", "green", "blue"]},
    {"enum": [1, "two", None, [3], {"four": 4}]},
    {"const": {"fixed": ["a", 1.5, True]}},
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    {"oneOf": [DIGIT, {"type": "boolean"}, SHORT]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 40, "multipleOf": 5}]},
    {"type": ["null", "boolean"]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    record(code={"type": "string", "pattern": "^(ab|cd){1,3}$"}),
    {"type": "string", "pattern": "^[\u0430-\u044f]{2,4}$"},
    record(größe={"enum": ["日本語", "naïve", "🙂", "e\u0301"]}),
    {"const": 'a "quote", a \\ and a\nline break <|im_end|> <think>'},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {"type": "array", "items": record(id=DIGIT), "maxItems": 2},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": 2},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {
        "type": "object",
        "properties": {"a": DIGIT, "b": DIGIT},
        "required": ["b"],
        "additionalProperties": False,
    },
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {
        "$ref": "#/$defs/tree",
        "$defs": {"tree": record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})},
    },
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "object"},
]


def check_replies(engine, options, count):
    """Seeded, sampled replies over all the schemas. Returns how many ended by themselves; those validate."""
    schemas = [SCHEMAS[seed % len(SCHEMAS)] for seed in range(count)]
    asked = (replace(options, json_schema=schema, seed=seed) for seed, schema in enumerate(schemas))
    generations, ended = [engine.submit("Describe a pet as JSON.", each) for each in asked], 0
    for schema, generation in zip(schemas, generations, strict=True):
        if (result := generation.result()).finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
            ended += 1
    return ended
