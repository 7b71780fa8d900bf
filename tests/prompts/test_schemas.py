"""Every finished output fits its schema, by another validator, over seeded schemas of every kind."""

import json
import os
import random
import subprocess

import jsonschema

COUNT = 300
NAMES = ["a", "name", "é", 'say "hi"', "a/b", "x y", "type", "$id"]


def scalar(draw):
    low = draw.randint(-500, 500)
    length = draw.randint(0, 4)
    return draw.choice(
        [
            {"type": "boolean"},
            {"type": ["null", "integer"]},
            {"type": "integer", "minimum": low, "maximum": low + draw.randint(0, 300)},
            {"type": "integer", "exclusiveMinimum": low, "maximum": low + 90, "multipleOf": draw.randint(2, 9)},
            {"type": "number", "minimum": low / 8, "maximum": low / 8 + 2.5},
            {"type": "string"},
            {"type": "string", "minLength": length, "maxLength": length + draw.randint(0, 5)},
            {"type": "string", "pattern": draw.choice([r"^[A-Z]{2}-\d{3}$", "^(yes|no)$", r"^\w{1,4}/[é\\\"]$", "ab"])},
            {"type": "string", "format": draw.choice(["date", "ipv4", "uuid"])},
            {"enum": draw.sample([None, 1.5, "red", "né\n", [1, 2], {"a": None}, False], 3)},
            {"const": draw.choice(NAMES)},
            {"$ref": "#/$defs/tree"},
        ]
    )


def record(draw, depth):
    names = draw.sample(NAMES, draw.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: schema(draw, depth - 1) for name in names},
        "required": draw.sample(names, draw.randint(0, len(names))),
        "additionalProperties": draw.choice([False, False, {"type": "null"}]),
    }


def schema(draw, depth):
    match draw.randrange(8) if depth else None:
        case 0 | 1 | 2:
            return record(draw, depth)
        case 3:
            least = draw.randint(0, 2)
            return {"type": "array", "items": schema(draw, depth - 1), "minItems": least, "maxItems": least + 2}
        case 4:
            return {"type": "array", "prefixItems": [scalar(draw), scalar(draw)], "items": False}
        case 5:
            return {"anyOf": [schema(draw, depth - 1), scalar(draw)]}
        case 6:
            kinds = [{"properties": {"kind": {"const": kind}, "value": scalar(draw)}} for kind in "ab"]
            return {"oneOf": [{"type": "object", "required": ["kind"], **kind} for kind in kinds]}
    return scalar(draw)


def test_every_finished_output_validates():
    tree = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}, "maxItems": 2}
    schemas = [{**schema(random.Random(seed), 2), "$defs": {"tree": tree}} for seed in range(COUNT)]
    # Random weights would write a string for ever.
    common = {"prompt": "Hi", "temperature": 1, "max_tokens": 250, "logit_bias": {ord('"'): 3, ord("}"): 2}}
    lines = [json.dumps({**common, "seed": seed, "guided_json": one}) for seed, one in enumerate(schemas)]
    command = [os.environ["SAMEBITS"], "generate", "--model", "random:tiny", "--prompts", "-", "--json"]
    printed = subprocess.run(command, input="\n".join(lines).encode(), stdout=subprocess.PIPE, check=False).stdout
    receipts = [json.loads(line) for line in printed.splitlines()]
    assert [receipt.get("error") for receipt in receipts] == [None] * COUNT

    finished = [
        (one, receipt) for one, receipt in zip(schemas, receipts, strict=True) if receipt["finish_reason"] == "stop"
    ]
    assert len(finished) > COUNT * 0.8
    for one, receipt in finished:
        jsonschema.validate(json.loads(receipt["text"]), one, format_checker=jsonschema.FormatChecker())
