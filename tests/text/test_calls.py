"""Reading replies, against what the families' own templates write."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import MARKERS, family, tool
from transformers.utils.chat_template_utils import render_jinja_template

import ferrule
from ferrule.runtime.options import Options
from ferrule.text.tools import ToolCallDelta

STRING, QUESTION = {"type": "string"}, [{"role": "user", "content": "Hi"}]
PLACE = {"type": "object", "properties": {"city": STRING, "zip": {"type": "integer"}}}
PROPERTIES = {"at": PLACE, "count": {"type": "integer"}, "exact": {"type": "boolean"}, "id": STRING, "note": STRING}
TOOLS = [tool("find", PROPERTIES | {"tags": {"type": "array", "items": STRING}}, "note"), tool("find_all", {})]
ARGUMENTS = {"at": {"city": "Zürich", "zip": 8001}, "count": -3, "exact": True, "id": "007"}
ARGUMENTS |= {"note": ' a "b" {c}, [d]\n\t<e> 🦙 ', "tags": ["x", "y z"]}
CALLS = [("find", ARGUMENTS), ("find_all", {})]
WRITE_NO_CALLS = {"smollm2", "smollm3", "gemma3", "lfm2", "phi4_mini"}
ONE_CALL = {"llama3_1", "llama3_2", "gptoss"}


def calling(calls, **fields):
    listed = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | fields


def calls_of(reply):
    return [(call.name, call.parsed) for call in reply.tool_calls]


def turn_in_transformers(name, message, **variables):
    def rendered(messages, opening):
        return render_jinja_template(
            [messages],
            TOOLS,
            None,
            family(name).source,
            False,
            False,
            opening,
            bos_token="<s>",
            eos_token="</s>",
            **variables,
        )[0][0]

    whole, prompt = rendered([*QUESTION, message], False), rendered(QUESTION, True)
    return whole.removeprefix(prompt) if whole.startswith(prompt) else whole.split("model\n")[-1]


@pytest.mark.parametrize("name", sorted(MARKERS.keys() - WRITE_NO_CALLS))
def test_what_a_template_writes_is_read_back(name):
    calls = CALLS[: 1 if name in ONE_CALL else 2]
    thought = dict.fromkeys(("reasoning_content", "thinking"), "Let me see.\n\nYes.")
    text = turn_in_transformers(name, calling(calls, **thought), enable_thinking=True)
    thinks = "Let me see" in text
    reply = family(name).writing(text, tools=TOOLS, think=thinks or None)
    assert (calls_of(reply), reply.text, reply.finish_reason) == (calls, "", "tool_calls")
    assert reply.reasoning == thought["thinking"] * thinks and (reply.usage.reasoning_tokens > 0) == thinks


@pytest.mark.parametrize("name", MARKERS)
def test_a_whole_exchange_reaches_the_model(name):
    """Also where the template has no place for tools, calls, several calls or a late system message."""
    turn = calling([("find", '{"note": "first-argument"}'), ("find", {"note": "second-argument"})], reasoning="Hm.")
    results = [{"role": "tool", "content": text} for text in ("first-result", "second-result")]
    messages = [{"role": "system", "content": "early-rule"}, *QUESTION, turn, *results]
    prompt = family(name).prompt([*messages, {"role": "developer", "content": "late-rule"}], tools=TOOLS)
    for wanted in (
        "find_all",
        "first-argument",
        "second-argument",
        "first-result",
        "second-result",
        "early-rule",
        "late-rule",
    ):
        assert prompt.count(wanted) == 1, wanted
    assert prompt.index("first-argument") < prompt.index("first-result") < prompt.index("second-result")
    assert "find_all" not in family(name).prompt(QUESTION, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("name", sorted(WRITE_NO_CALLS))
def test_calls_that_are_written_for_a_template_are_read_back(name):
    turns = [family(name).prompt([*QUESTION, turn, *QUESTION]) for turn in (calling(CALLS), calling([], content="\0"))]
    before, after = turns[1].split("\0")
    assert calls_of(family(name).writing(turns[0].removeprefix(before).removesuffix(after), tools=TOOLS)) == CALLS


@pytest.mark.parametrize("name", MARKERS)
def test_markers_from_users_tools_and_descriptions_stay_text(name):
    def markers(text):
        messages = [{"role": "user", "content": text}, calling(CALLS[1:]), {"role": "tool", "content": text}]
        ids = model.prompter.encode(messages, Options(tools=[tool("f", {"a": STRING | {"description": text}})])).ids
        return [token for token in ids if token in special.values()]

    model = family(name)
    special = model.tokenizer.controls.ids | model.tokenizer.added.ids
    named = [text for text in special if text in model.source or text in model.tokenizer.controls.ids]
    assert markers(" ".join(named)) == markers("plain")


FIND = '{"name": "find", "arguments": {"note": "a"}}'
NOTE = [("find", {"note": "a"})]


@pytest.mark.parametrize(
    ("name", "written", "text", "calls"),
    [
        ("qwen2_5", f"One moment.\n\n<tool_call>\n{FIND}\n</tool_call>\n", "One moment.", NOTE),
        ("qwen2_5", '<tool_call>{"arguments": {"note": "a"}, "name": "find"}</tool_call>', "", NOTE),
        ("qwen2_5", r'<tool_call>{"name": "find", "arguments": "{\"note\": \"a\"}"}</tool_call>', "", NOTE),
        ("qwen2_5", "<tool_call>{'name': 'find', 'arguments': {'note': 'a',}\n</tool_call>", "", NOTE),
        ("qwen2_5", '<tool_call>{"name": "other"}</tool_call>', "", [("other", {})]),
        (
            "qwen2_5",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\n"}}',
            "",
            [("f", {"a": "</tool_call>\n"})],
        ),
        ("qwen2_5", "Use <tool_call> tags. \n", "Use <tool_call> tags. \n", []),
        ("qwen2_5", '<tool_call>{"name": "find", "note": "a"}</tool_call>', None, []),
        ("qwen2_5", FIND, FIND, []),
        ("qwen3", "<think>\nIs it <tool_call>?\n</think>\n\nWrite <think>.", "Write <think>.", []),
        ("qwen3_coder", "<function=find>\n<parameter=note>a</parameter></function>\n</tool_call>", "", NOTE),
        ("qwen3_coder", "Try <function=x> or <function=", None, []),
        ("smollm2", f"[{FIND}, {FIND}]", "", NOTE * 2),
        ("smollm2", "<tool_call>[]</tool_call>None fits.", "None fits.", []),
        ("smollm2", "[1, 2]", None, []),
        ("llama3_1", f"<|python_tag|>{FIND}; {FIND}<|eom_id|>", "", NOTE * 2),
        ("llama3_1", '{"type": "function", "name": "find", "parameters": {"note": "a"}}', "", NOTE),
        ("llama3_1", ' {"name": "Ann", "parameters": {}}', None, []),
        ("llama3_1", '{"name": "find", "age": 3}', None, []),
        ("llama3_1", '<|python_tag|>print("a")', None, []),
        ("mistral_medium_3_5", 'So.[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{"note": "a"}', "So.", NOTE),
        (
            "lfm2",
            r"<|tool_call_start|>[f(a='\'\x41\d', b=None)]<|tool_call_end|>Ok",
            "Ok",
            [("f", {"a": r"'A\d", "b": None})],
        ),
        ("gemma4", "A<|channel>thought\nHm<channel|>B", "AB", []),
        (
            "gptoss",
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"note":"a"}<|call|>',
            "So.",
            NOTE,
        ),
        ("gptoss", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>A", "A", []),
        ("gptoss", "No header.", None, []),
    ],
)
def test_what_models_also_write(name, written, text, calls):
    reply = family(name).writing(written, tools=TOOLS)
    assert (reply.text, calls_of(reply)) == (written if text is None else text, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")


def test_a_malformed_call_keeps_its_text_and_can_go_back_into_the_history():
    model = family("qwen2_5")
    reply = model.writing('<tool_call>{"name": "find", "arguments": {"count": 1 + 2}}</tool_call>', tools=TOOLS)
    assert (calls_of(reply), reply.finish_reason) == ([("find", None)], "stop")
    assert "+ 2" in reply.tool_calls[0].arguments and "+ 2" in model.prompt([*QUESTION, reply.message, *QUESTION])


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "lfm2_2_5_v2", "mistral_nemo"]
)
def test_a_call_that_is_cut_off_anywhere_shows(name):
    model, text = family(name), turn_in_transformers(name, calling([("find", {"count": 12, "note": "ab"})]))
    whole = model.writing(text, tools=TOOLS)
    for limit in range(3, len(whole.tokens)):
        reply = model.writing(text, tools=TOOLS, max_tokens=limit)
        assert reply.finish_reason == "length" and bool(reply.text) != bool(reply.tool_calls)
        for call in reply.tool_calls:
            assert call.parsed in (None, whole.tool_calls[0].parsed)


def test_stop_strings_end_only_the_answer_and_one_call_ends_the_reply_on_request():
    text = f"<think>a.</think>b<tool_call>{FIND}</tool_call><tool_call>{FIND}</tool_call>ca.d"
    reply = family("qwen3").writing(text, tools=TOOLS, stop=["a.", '"'])
    assert (reply.reasoning, reply.text, calls_of(reply), reply.stop_string) == ("a.", "bc", NOTE * 2, "a.")
    reply = family("qwen3").writing(text, tools=TOOLS, parallel_tool_calls=False)
    assert (reply.text, calls_of(reply), reply.finish_reason) == ("b", NOTE, "tool_calls")


def test_a_control_token_that_is_only_spelled_makes_no_call():
    model = family("mistral_nemo")
    reader = model.prompter.prepare(QUESTION, Options(tools=TOOLS))[0].reader
    for token in model.tokenizer.encode(text := f"See [TOOL_CALLS][{FIND}]"):
        reader.push(token)
    reader.finish()
    assert reader.take() == (text, "", [])


FRAGMENTS = [
    *"{}[](),:=;\"'\\ \n<>aé🦙",
    *("find", "true", "12", r"\u00e9", FIND, FIND[:30], "thought\n", "call:find{note:", "[find(note=", "analysis"),
    *(" to=functions.find", "<function=find>\n", "<parameter=note>\n", "<parameter=count>", "\n</parameter>\n"),
    *("</function>", "<tool_call>", "</tool_call>", "STOP"),
]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "gptoss", "gemma4", "lfm2"]
)
@settings(max_examples=60)
@given(data=st.data())
def test_the_result_is_the_same_however_the_text_is_cut_into_tokens(name, data):
    model = family(name)
    tokenizer, markers = model.tokenizer, " ".join(MARKERS[name]).split()
    markers = [each for each in markers if tokenizer.controls.ids.get(each) not in tokenizer.stop_ids]
    text = "" if name in WRITE_NO_CALLS else turn_in_transformers(name, calling(CALLS[:1], reasoning_content="Hm"))
    for fragments in data.draw(st.lists(st.lists(st.sampled_from(FRAGMENTS + markers * 2), max_size=8), max_size=3)):
        place = data.draw(st.integers(0, len(text)))
        text = text[:place] + "".join(fragments) + text[place:]
    random = data.draw(st.randoms(use_true_random=True))

    def read(longest):
        reader, said = model.prompter.prepare(QUESTION, Options(tools=TOOLS, stop=["STOP", "a\n"]))[0].reader, []
        for part in tokenizer.controls.split(text):
            if isinstance(part, int):
                reader.push(part)
            rest = b"" if isinstance(part, int) else part.encode()
            while rest:
                cut = random.randint(1, longest)
                tokenizer._pieces[0], rest = rest[:cut], rest[cut:]  # token 0 stands for any bytes
                reader.push(0)
                said.append(reader.take())
        tokenizer._pieces.pop(0, None)
        reader.finish()
        texts, thoughts, deltas = zip(*said, reader.take(), strict=True)
        calls = ToolCallDelta.joined(delta for own in deltas for delta in own)
        return "".join(texts), "".join(thoughts), [(call.name, call.arguments) for call in calls], reader.called

    whole = read(10**6)
    assert whole == read(1) == read(9)
    repr(whole).encode()


@pytest.mark.parametrize(
    ("name", "think", "ending"),
    [
        ("qwen3", None, "assistant\n"),
        ("qwen3", False, "<think>\n\n</think>\n\n"),
        ("qwen3_5_think", "low", "<think>\n"),
        ("gptoss", False, "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("qwen2_5", False, "assistant\n"),
    ],
)
def test_the_prompt_ends_as_thinking_asks(name, think, ending):
    assert family(name).prompt(QUESTION, think=think).endswith(ending)


def test_an_effort_becomes_the_nearest_that_the_template_knows():
    assert "Reasoning: high" in family("gptoss").prompt(QUESTION, think="high")
    assert "set to xhigh" in family("qwen3_8").prompt(QUESTION, think="high")
    assert '"high"' in family("mistral_medium_3_5").prompt(QUESTION, think="low")
    assert "<|think|>" in family("gemma4").prompt(QUESTION, think=True)
    with pytest.raises(ferrule.Error, match="needs a model that thinks"):
        family("qwen2_5").prompt(QUESTION, think=True)


def test_without_a_switch_the_marker_of_reasoning_is_ruled_out():
    model = family("lfm2_2_5_v2")
    assert model.writing("<think>a</think>b").reasoning == "a"
    assert not model.writing("<think>a</think>b", think=False).reasoning


@pytest.mark.parametrize(
    ("name", "last", "ending", "written", "expected"),
    [
        ("qwen2_5", {"content": "It is "}, "assistant\nIt is ", "a", ("", "a")),
        ("qwen3", {"content": "It"}, "<think>\n\n</think>\n\nIt", " is", ("", " is")),
        ("qwen3", {"content": "<think>\nSo"}, "assistant\n<think>\nSo", " a</think>b", (" a", "b")),
        ("qwen3_5_think", {"reasoning": "So"}, "<think>\nSo", " a</think>b", (" a", "b")),
        ("qwen3_5_think", {"reasoning": "So", "content": "It"}, "<think>\nSo</think>\n\nIt", " is", ("", " is")),
        ("gptoss", {"content": "It"}, "<|channel|>final<|message|>It", " is", ("", " is")),
    ],
)
def test_a_final_message_is_continued(name, last, ending, written, expected):
    messages = [*QUESTION, {"role": "assistant"} | last]
    assert family(name).prompt(messages, continue_final_message=True).endswith(ending)
    reply = family(name).writing(written, messages, continue_final_message=True)
    assert (reply.reasoning, reply.text) == expected
