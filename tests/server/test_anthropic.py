"""Anthropic's own client, checking every answer against its types."""

import anthropic
import pytest
from support.server import HELLO

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "It helps.", "input_schema": CITY}
BUSY = (
    '<think>\nHm.\n</think>\n\nLooking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def call(model="small", messages=HELLO, max_tokens=300, **fields):
        if request.param == "whole":
            return server.anthropic.messages.create(model=model, messages=messages, max_tokens=max_tokens, **fields)
        with server.anthropic.messages.stream(
            model=model, messages=messages, max_tokens=max_tokens, **fields
        ) as stream:
            return stream.get_final_message()

    return call


def test_a_message_is_the_one_in_process_and_counts_agree(create, llm, server):
    system = [
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "OK"},
    ]
    expected = llm.chat([{"role": "system", "content": "Be brief.\nOK"}, *HELLO], max_tokens=12)
    message = create(system=system, max_tokens=12, extra_body={"temperature": 0})
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    counted = server.anthropic.messages.count_tokens(model="small", system=system, messages=HELLO).input_tokens
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_a_call_and_their_way_back(create, script, display):
    prompts, fields = script(BUSY), {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    message = create("thinker", **fields)
    thought, text, call = message.content
    assert thought.thinking == ("" if display == "omitted" else "Hm.")
    assert (text.text, call.input, message.stop_reason) == ("Looking.", {"city": "Oslo"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "No such city", "is_error": True}
    turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    create("thinker", turns, **fields)
    assert BUSY in prompts[-1] and "<tool_response>\nError: No such city" in prompts[-1]


def test_thinking_is_off_unless_it_is_asked_for(create, script):
    prompts = script("Yes. END more")
    message = create("thinker", stop_sequences=[" END"])
    assert prompts[0].endswith("</think>\n\n")
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("Yes.", "stop_sequence", " END")


def test_a_last_message_of_the_assistants_is_continued(create, script):
    prompts = script(" blue.")
    message = create(messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert prompts[0].endswith("It is") and (message.content[0].text, message.stop_reason) == (" blue.", "end_turn")


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_required_tool_is_enforced(create, choice):
    assert [block.input for block in create(tools=[WEATHER], tool_choice=choice).content] == [{"city": "Oslo"}]


def test_a_schema(create):
    message = create(output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert "".join(message.content[0].text.split()) == '{"city":"Oslo"}'


def test_what_claude_code_sends(server, script):
    prompts = script("Hi")
    message = server.post(
        "/v1/messages?beta=true",
        model="small",
        max_tokens=32000,
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2"},
            {"type": "text", "text": "Code."},
        ],
        messages=[*HELLO, {"role": "system", "content": [{"type": "text", "text": "# Environment"}]}],
        tools=[WEATHER | {"defer_loading": True}],
        metadata={"user_id": "u"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
    )
    assert message["content"] == [{"type": "text", "text": "Hi"}]
    assert "Code." in prompts[0] and "# Environment" in prompts[0] and "billing" not in prompts[0]


def test_models_and_errors(create, server):
    assert "small" in [model.id for model in server.anthropic.models.list()]
    with pytest.raises(anthropic.NotFoundError) as raised:
        create("absent")
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image"):
        create(messages=[{"role": "user", "content": [picture]}])
