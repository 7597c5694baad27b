"""Whatever a grammar lets a model write must satisfy jsonschema, and what a model would rightly write must get by."""

import json
import re

import jsonschema
import numpy as np
import pytest
from support.dialects import family, tool

import ferrule

STRING, QUESTION = {"type": "string"}, [{"role": "user", "content": "Hi"}]
PROPERTIES = {
    "note": STRING,
    "maybe": {"anyOf": [STRING, {"type": "null"}], "default": None},
    "unit": {"type": "string", "enum": ["c", "cm", "7"]},
    "code": {"type": "string", "pattern": r"^\d{3}$"},
    "count": {"type": "integer", "minimum": 3, "maximum": 99, "multipleOf": 7},
    "ratio": {"type": "number", "minimum": -1.5, "exclusiveMaximum": 2},
    "on": {"type": "boolean"},
    "a b": {"type": "array", "items": {"type": "object", "properties": {"x": STRING}, "required": ["x"]}},
    "at": {"$ref": "#/$defs/place"},
    "again": {"$ref": "#/properties/count"},
}
DEFINITIONS = {"$defs": {"place": {"type": "object", "properties": {"zip": {"const": 8001}}, "required": ["zip"]}}}
TOOLS = [tool("find", PROPERTIES, "unit", "code", "count", "at", **DEFINITIONS), tool("find_all", {})]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
KINDS = ["qwen3", "qwen3_5_think", "smollm2", "llama3_1", "mistral_nemo", "mistral_medium_3_5", "gptoss", "gemma4_v10"]
KINDS += ["lfm2", "phi4_mini"]


def rambling(name, seed, **options):
    """A model that writes at random, with a taste for markup and for whatever closes something."""
    model = family(name)
    tokenizer, logits = model.tokenizer, np.zeros(model.tokenizer.size, np.float32)
    logits[[*b'"]}),\n', *tokenizer.controls.ids.values(), *tokenizer.added.ids.values()]] = 3.5
    closer, rng = b"\n</parameter>", np.random.default_rng(seed)

    def logits_at(index):
        return logits + 9 * (np.arange(tokenizer.size) == closer[index % len(closer)]) * np.float32(rng.random() < 0.97)

    return model.run(QUESTION, logits_at, temperature=1, seed=seed, **options)


@pytest.mark.parametrize("name", KINDS)
def test_required_calls_keep_to_their_schemas(name):
    for seed in range(8):
        reply = rambling(name, seed, tools=TOOLS, tool_choice="required" if seed % 2 else "find")
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        assert seed % 2 or [call.name for call in reply.tool_calls] == ["find"]
        for call in reply.tool_calls:
            jsonschema.validate(call.parsed, SCHEMAS[call.name])


@pytest.mark.parametrize("name", KINDS)
def test_a_strict_tool_or_a_schema_leaves_the_choice_to_the_model(name):
    strict = [{"function": each["function"] | {"strict": True}} for each in TOOLS]
    schema, kinds = SCHEMAS["find"], set()
    for seed in range(10):
        reply = rambling(name, seed, tools=strict, **{"schema": schema} if seed % 2 else {})
        kinds.add(reply.finish_reason)
        for call in reply.tool_calls:
            jsonschema.validate(call.parsed, SCHEMAS[call.name])
        if seed % 2 and not reply.tool_calls:
            jsonschema.validate(json.loads(reply.text), schema)
    assert "length" not in kinds


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3",
            '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"a": "x y", "b": true}}\n</tool_call>',
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=a>\nx y\n</parameter>\n<parameter=b>\ntrue\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
        ("llama3_2", '{"name": "f", "parameters": {"a": "x y", "b": true}}'),
        ("llama3_2", '<|python_tag|>{"name": "f", "parameters": {"a": "x y", "b": true}}'),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "f", "arguments": {"a": "x y", "b": true}}]'),
        ("mistral_medium_3_5", '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"a": "x y", "b": true}'),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":"x y","b":true}',
        ),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x y<|"|>,b:true}<tool_call|>'),
        ("lfm2", '<|tool_call_start|>[f(a="x y", b=True)]<|tool_call_end|>'),
    ],
)
def test_the_grammar_lets_a_models_own_form_through(name, text):
    tools = [tool("f", {"a": STRING, "b": {"type": "boolean"}}, "a")]
    for options in ({"tools": tools, "tool_choice": "required"}, {"tools": [{**tools[0]["function"], "strict": True}]}):
        reply = family(name).writing(text, **options)
        assert family(name).tokenizer.decode(reply.tokens) == text
        assert [call.parsed for call in reply.tool_calls] == [{"a": "x y", "b": True}]
    header = "<|channel|>final<|message|>" * (name == "gptoss")
    assert family(name).writing(header + "No need.", **options).text == "No need."


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "mistral_medium_3_5"])
def test_the_grammar_applies_after_the_reasoning(name):
    replies = [rambling(name, seed, regex=r"[a-c]{2}-\d", think=True) for seed in range(12)]
    assert all(re.fullmatch(r"[a-c]{2}-[0-9]", reply.text) for reply in replies)
    assert any(reply.reasoning for reply in replies)
    assert not any(rambling(name, seed, regex="a|b", think=False).reasoning for seed in range(4))


def test_an_answer_may_quote_markup():
    text = '{"a": "<tool_call>{} <think>"}'
    assert family("qwen3").writing(text, schema={"type": "object"}, tools=TOOLS).text == text


def test_white_space_is_bounded_and_objects_take_only_listed_keys():
    model, schema = family("smollm2"), {"type": "object", "properties": {"a": {"type": "integer"}}}
    blank = np.float32(
        np.isin(np.arange(model.tokenizer.size), [*b" \n\t"]) + 0.5 * (np.arange(model.tokenizer.size) == ord("}"))
    )
    assert len(model.run(QUESTION, lambda _: blank.copy(), schema=schema).text) < 50
    assert model.writing('{\n  "a": 1\n}', schema=schema).text == '{\n  "a": 1\n}'
    assert model.writing('{"a": 1, "b": 2}', schema=schema | {"additionalProperties": True}).text == '{"a": 1, "b": 2}'
    assert "b" not in model.writing('{"b": 2}', schema=schema, max_tokens=20).text


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= many last\nmany ::= "x"+\nlast ::= "xy"', "xxxy"),
        ('\ufeff# sums\r\nroot ::= term ("+" term)*\r\n\r\nterm ::= [0-9]+ | "(" root ")"\r\n', "(1+22)+3"),
        ('root ::= "e\u0301" [^a]{2} "/"', "e\u0301🦙b/"),
        (r'root ::= "\u00e9\U0001F999" [\u0080-\u00ff] [^\u0000-\u001f?] "\x80"', "é🦙ü \x80"),
        ('root ::= "b" ' + '("a" ' * 24 + ")?" * 24, "baaa"),
        ('root ::= "<" .+ ">"', "<a\nb>"),
        (r'root ::= "\[#.\]\\\"" [a&&b] [+--] [x\-z] [\]^/-]+ # "', '[#.]\\"&,-]^/-'),
        ('root ::= start A a 1st\nstart ::= "s\t"\nA ::= "A"\na ::= "a"\n1st ::= "1"', "s\tAa1"),
    ],
)
def test_gbnf(grammar, text):
    reply = family("smollm2").writing(text, grammar=grammar)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert family("smollm2").writing("?" + text, grammar=grammar, max_tokens=9).text[0] != "?"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else STRING


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "The schema cannot be enforced.*uniqueItems"),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"schema": {"type": "text"}}, "Invalid type: text"),
        ({"schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"minimum": float("nan")}}, "not finite"),
        ({"schema": "{}"}, "as a dict"),
        ({"schema": nested(70)}, "nested more than 64"),
        ({"schema": {"const": "a" * 300_000}}, "limit is 262,144"),
        ({"regex": "(?=a)"}, "The regex cannot be enforced.*look-around"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"schema": {"$ref": "#"}}, "no text fits it"),
        ({"regex": "a", "schema": {}}, "only one of schema and regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "think": False, "logit_bias": {97: -np.inf}}, "every token that the grammar allows"),
        ({"grammar": "root ::= missing"}, "GBNF: Rule 'missing'"),
        ({"grammar": "root ::= " + "".join(f"r{i}\nr{i} ::= " for i in range(128)) + '"a"'}, "chain of more than 128"),
        ({"regex": "(a{300}){300}", "think": False}, "65,536 bytes in a row"),
        ({"regex": "b|a((c{1000}){1000}){1000}", "think": False}, "65,536 bytes in a row"),
        ({"grammar": '# a\nroot ::= "a b" %'}, "line 2, 'root ::= \"a b\" %'"),
        ({"grammar": r'root ::= "\d"'}, "not a known escape"),
        ({"grammar": r'root ::= "\ud800"'}, "not a whole character"),
        ({"grammar": "root ::= " + '("a" ' * 25 + ")*" * 25}, "limit is 24 levels"),
        ({"grammar": "root ::= " + "[" * 100_000}, "never closed"),
        ({"grammar": "root ::= " + "(" * 9999}, "nested too deeply"),
        ({"tools": [*TOOLS, tool("odd", {"a": {"not": {}}})], "tool_choice": "required"}, 'tool odd cannot.*"not"'),
        ({"tools": TOOLS, "tool_choice": "fnid"}, "Did you mean find"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS * 2}, "Two tools are named find"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [tool('a"', {})]}, "The name of tools"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_what_cannot_be_kept_is_refused_by_name(name, options, message):
    with pytest.raises(ferrule.Error, match=message):
        family(name).writing("a", **options)


def test_the_longest_chain_of_references_does_not_overflow_the_stack():
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(990)}
    assert family("qwen3").writing("{}", schema={"$ref": "#/$defs/0", "$defs": links | {"990": {}}}).text == "{}"


def test_a_tool_that_is_not_enforced_may_have_any_schema():
    assert family("qwen3").writing("a", tools=[tool("odd", {"a": {"not": {}}})]).text == "a"
