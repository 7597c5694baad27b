"""OpenAI's own client, checking every answer against its types."""

import asyncio
import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from support.dialects import tool
from support.server import HELLO

from ferrule.runtime.constraint import Compiler
from ferrule.server.errors import Refusal
from ferrule.server.response_store import ResponseStore

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

WEATHER = tool("weather", {"city": {"enum": ["Oslo", "Bern"]}}, "city")
CLOCK = tool("clock", {})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
BUSY = f"<think>\nHm.\n</think>\n\nLooking.\n{CALL % 'Oslo'}\n{CALL % 'Bern'}"


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    def call(model="small", messages=HELLO, **fields):
        if request.param == "whole":
            return server.openai.chat.completions.create(model=model, messages=messages, **fields)
        fields["stream_options"] = {"include_usage": True}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(model=model, messages=messages, stream=True, **fields):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return call


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def call(model="small", **fields):
        if request.param == "whole":
            return server.openai.responses.create(model=model, **fields)
        with server.openai.responses.stream(model=model, **fields) as stream:
            events = list(stream)
        assert [each.sequence_number for each in events] == list(range(len(events)))
        response = events[-1].response
        assert (
            "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
        )
        return response

    return call


def test_a_chat_is_the_one_in_process(chat, llm):
    expected, answer = llm.chat(HELLO, max_tokens=20), chat(temperature=0, max_completion_tokens=20)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.usage.prompt_tokens, 20)


def test_n_seeded_replies_at_openais_temperature(chat, llm):
    answer = chat(n=3, seed=5, max_tokens=9)
    expected = [llm.chat(HELLO, temperature=1, seed=seed, max_tokens=9) for seed in (5, 6, 7)]
    assert [each.message.content for each in answer.choices] == [each.text for each in expected]
    assert len({each.text for each in expected}) == 3
    assert answer.usage.total_tokens == expected[0].usage.prompt_tokens + sum(len(each.tokens) for each in expected)


@pytest.mark.parametrize(
    "option",
    [
        {"top_p": 0.3},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repeat_penalty": 3},
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_sampler(server, llm, option):
    usual = {"seed": 1, "max_tokens": 80, "ignore_eos": True}
    said = server.post("/v1/chat/completions", model="small", messages=HELLO, **usual, **option)["choices"][0]
    expected, plain = (llm.chat(HELLO, temperature=1, **usual, **each).text for each in (option, {}))
    assert said["message"]["content"] == expected != plain


def test_logit_bias_and_logprobs(chat, llm):
    (token,) = llm.tokenize("z")
    choice = chat(logit_bias={str(token): 100}, max_tokens=3, logprobs=True, top_logprobs=2).choices[0]
    assert choice.message.content == "zzz"
    first, logits = choice.logprobs.content[0], llm.logits(llm.prompt_ids(HELLO))[-1].astype(float)
    expected = logits - np.log(np.exp(logits).sum())
    assert (first.token, first.bytes, first.logprob) == ("z", [122], pytest.approx(expected[token], abs=1e-5))
    assert [each.logprob for each in first.top_logprobs] == pytest.approx(np.sort(expected)[:-3:-1], abs=1e-5)


def test_a_bias_of_false_bans_a_token_and_one_of_zero_does_not(server, script, llm):
    script("z")
    for amount, allowed in ((0, True), (False, False)):
        fields = {"prompt": "a", "max_tokens": 1, "logit_bias": [[llm.tokenize("z")[0], amount]]}
        assert (server.post("/v1/completions", model="small", **fields)["choices"][0]["text"] == "z") == allowed


def test_reasoning_and_calls_and_their_way_back(chat, script):
    prompts = script(BUSY)
    choice = chat("thinker", tools=[WEATHER]).choices[0]
    message, calls = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hm.", "Looking.")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Bern"]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    chat("thinker", [*HELLO, message, *results], tools=[WEATHER])
    assert BUSY in prompts[-1] and prompts[-1].count("<tool_response>\nRain") == 2
    for effort, template in (("none", {}), ("high", {"enable_thinking": False})):
        chat("thinker", reasoning_effort=effort, max_tokens=1, extra_body={"chat_template_kwargs": template})
        assert prompts[-1].endswith("</think>\n\n")


def test_references_to_stored_items_stand_for_the_items(server, script):
    prompts = script(BUSY)
    first = server.post(
        "/v1/responses", model="thinker", input="Hello", tools=[{"type": "function"} | WEATHER["function"]]
    )
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for items in (first["output"], references):
        server.post("/v1/responses", model="thinker", input=[*HELLO, *items], max_output_tokens=1)
    assert prompts[-1] == prompts[-2] and BUSY in prompts[-1]
    assert "twice" in server.refusal("/v1/responses", model="thinker", input=references * 2)
    server.openai.responses.delete(first["id"])
    assert "not found" in server.refusal("/v1/responses", 404, model="thinker", input=references)


def test_a_negative_seed_is_a_seed(chat):
    assert len({chat(seed=seed, max_tokens=12).choices[0].message.content for seed in (-5, -5, -6)}) == 2


def test_n_replies_share_one_grammar_and_each_goes_its_own_way(server, llm, monkeypatch):
    asked, compiled, compile = {"regex": "[a-z]{3}-x-[0-9]{3}", "max_tokens": 20}, [], Compiler.compile
    expected = [llm.chat(HELLO, temperature=1, seed=seed, **asked).text for seed in (5, 6, 7)]
    monkeypatch.setattr(Compiler, "compile", lambda *given: compiled.append(1) or compile(*given))
    choices = server.post("/v1/chat/completions", model="small", messages=HELLO, n=3, seed=5, **asked)["choices"]
    assert [each["message"]["content"] for each in choices] == expected
    assert (len(set(expected)), len(compiled)) == (3, 1)


def test_a_named_tool_is_enforced_on_a_model_whose_template_has_none(chat, script):
    prompts = script("No.")
    named = {"type": "function", "function": {"name": "weather"}}
    (call,) = chat(tools=[CLOCK, WEATHER], tool_choice=named, seed=0).choices[0].message.tool_calls
    assert call.function.name == "weather" and "Oslo" in prompts[0]
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


class Reading(pydantic.BaseModel):
    level: int = pydantic.Field(ge=10, le=99, multiple_of=7)
    code: str = pydantic.Field(pattern=r"^\d{3}$")


def test_a_schema_with_a_range_a_multiple_and_a_pattern(server):
    for seed in range(3):
        answer = server.openai.chat.completions.parse(model="small", messages=HELLO, response_format=Reading, seed=seed)
        assert isinstance(answer.choices[0].message.parsed, Reading)
    assert isinstance(
        server.openai.responses.parse(model="small", input="Hi", text_format=Reading).output_parsed, Reading
    )
    unique = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array", "uniqueItems": True}}}
    assert "uniqueItems" in server.refusal(
        "/v1/chat/completions", model="small", messages=HELLO, response_format=unique
    )


@pytest.mark.parametrize("field", [{"regex": "yes|no"}, {"grammar": 'root ::= "yes" | "no"'}], ids=str)
def test_a_regex_and_a_grammar(chat, field):
    assert chat(extra_body=field).choices[0].message.content in ("yes", "no")


@pytest.mark.parametrize("stream", [False, True])
def test_completions_score_prompts_as_lm_eval_asks(server, llm, stream):
    prompts = [llm.tokenize("The sky é"), llm.tokenize("ab")]
    fields = {"model": "small", "prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    # The client's types leave out the nulls that OpenAI itself sends here.
    lenient = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    answer = lenient.completions.create(**fields, stream=stream)
    choices = sorted(
        (each for chunk in (answer if stream else [answer]) for each in chunk.choices), key=lambda c: c.index
    )
    for ids, choice in zip(prompts, choices, strict=True):
        logits = llm.logits(ids).astype(float)
        expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
        assert choice.logprobs.token_logprobs[:-1] == pytest.approx([None, *expected], abs=1e-5)
        assert choice.text == llm.detokenize(ids) + llm.generate(ids, 1).text
    assert choices[0].logprobs.tokens[8:10] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert choices[0].logprobs.text_offset[7:] == [7, 8, 8, 9]


def test_a_completion_is_sixteen_tokens_by_default(server, llm):
    answer = server.openai.completions.create(model="small", prompt="Once", temperature=0)
    assert answer.choices[0].text == llm.generate("Once", 16).text


def test_a_response_goes_on_from_the_one_before_without_its_instructions(respond, llm, server):
    first = respond(input="Hello", instructions="Be brief.", temperature=0, max_output_tokens=8)
    expected = llm.chat([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=8)
    assert (first.output_text, first.status) == (expected.text, "incomplete")
    second = respond(input="More", previous_response_id=first.id, temperature=0, max_output_tokens=8, store=False)
    history = [*HELLO, expected.message, {"role": "user", "content": "More"}]
    assert second.output_text == llm.chat(history, max_tokens=8).text
    assert server.openai.responses.retrieve(first.id).output_text == first.output_text
    server.openai.responses.delete(first.id)
    for gone in (first, second):
        with pytest.raises(openai.NotFoundError):
            respond(input="More", previous_response_id=gone.id)


def test_a_responses_reasoning_and_calls_and_their_way_back(respond, script):
    prompts, tools = script(BUSY), [{"type": "function", **WEATHER["function"], "strict": False}]
    first = respond("thinker", input=HELLO, tools=tools)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.output_text, first.status) == ("Hm.", "Looking.", "completed")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in first.output[2:]]
    respond("thinker", input=[*HELLO, *first.output, *results], tools=tools)
    respond("thinker", input=results, previous_response_id=first.id, tools=tools)
    assert BUSY in prompts[-1] and prompts[-1] == prompts[-2]


def test_a_responses_logprobs_cover_its_text(respond, script):
    script("a😀b")
    (part,) = respond(input="Hi", include=["message.output_text.logprobs"]).output[0].content
    assert bytes(byte for each in part.logprobs for byte in each.bytes).decode() == part.text == "a😀b"


def test_what_codex_sends(server, script):
    prompts = script(CALL.replace("weather", "sky__weather") % "Oslo")
    parts = [{"type": "input_text", "text": "Be careful."}]
    response = server.post(
        "/v1/responses",
        model="thinker",
        input=[*HELLO, {"type": "message", "id": "m", "role": "developer", "content": parts}, *HELLO],
        tools=[
            {"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER["function"]}]},
            {"type": "web_search", "external_web_access": False},
        ],
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        client_metadata={"turn_id": "t"},
    )
    assert "Be careful." in prompts[0]
    assert [(item["namespace"], item["name"]) for item in response["output"]] == [("sky", "weather")]
    assert "web_search" in server.refusal("/v1/responses", model="small", input="Hi", tools=[{"type": "web_search"}])


def test_stored_responses_are_bounded_and_the_least_used_go():
    store = ResponseStore(1000)
    for number in range(30):
        asyncio.run(store.add({"id": str(number)}, [{"content": "x" * 200}]))
        asyncio.run(store.conversation("0"))
    assert asyncio.run(store.response("29")) == b'{"id":"29"}'
    with pytest.raises(Refusal, match="not found"):
        asyncio.run(store.response("26"))


def test_models(server):
    assert {"small", "thinker", "pirate:latest"} <= {model.id for model in server.openai.models.list()}
    assert server.openai.models.retrieve("PIRATE").id == "pirate:latest"
    with pytest.raises(openai.NotFoundError, match="Did you mean pirate"):
        server.openai.chat.completions.create(model="pirat", messages=HELLO)
