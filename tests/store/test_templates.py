"""Templates in Go's syntax, against the prompts that the real Ollama writes from them."""

import contextlib
import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.ollama_store import add_model

import ferrule
from ferrule.store import catalog
from ferrule.store.templates.choice import with_template
from ferrule.store.templates.go_to_jinja import to_jinja
from ferrule.text.chat import TEMPLATE_KEY
from ferrule.text.messages import checked_messages
from ferrule.text.sandbox import Template


def said(role, content="", **others):
    return {"role": role, "content": content, **others}


SYSTEM, ASKED, ANSWERED = said("system", "Be brief."), said("user", " Why {{ 'é' }}?\n"), said("assistant", "So.")
PROPERTIES = {"a": {"type": "integer", "description": "One"}, "b": {"type": ["string", "null"], "enum": ["p", "q"]}}
PARAMETERS = {"type": "object", "required": ["a"], "properties": PROPERTIES}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": PARAMETERS}}
CALLED = said("assistant", tool_calls=[{"function": {"name": "add", "arguments": {"a": 1, "b": "p"}}}])
RESULT = said("tool", "2", name="add", tool_name="add")
CHATS = [[ASKED], [SYSTEM, ASKED, ANSWERED, ASKED], [ASKED, ASKED, ASKED, ANSWERED, ANSWERED, SYSTEM, ASKED]]

EXCHANGES = """{{ if .System }}S: {{ .System }}\r\n{{ end }}{{ if .Prompt -}} \n U: {{ .Prompt }}
{{ end }}A:{{ if .Response }} {{ .Response }}{{ end }}<|endoftext|>\n"""
TURNS = r"""{{- /* a comment }} */ -}}
{{- $asked := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" "tool" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- with .System }}[{{ . }}]{{ else }}[none \ '{% %}']{{ end }}
{{- range .Tools }}{{ json . }} {{ .Function.Parameters.Required }}
  {{- range $name, $p := .Function.Parameters.Properties }}
  {{ $name }}: {{ $p | toTypeScriptType }} {{ $p.Type }} {{ len $p.Type }} {{ index $p.Type 0 }} {{ $p.Enum | len }}
  {{- end }}
{{- else }} no tools{{ end }}
{{ range $i, $_ := .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if and (ne .Role "assistant") (ge $i $asked) }}>{{ else if not $last }}-{{ else }}={{ end }}
  {{- printf "%s #%d 100%%\t" .Role $i }}{{ print (index $.Messages $i).Content `\n` $i $last }}
  {{- if and $.IsThinkSet .Thinking }}<think>{{ .Thinking }}</think>{{ end }}
  {{- range .ToolCalls }}{{ .Function.Name }}{{ .Function.Arguments }}
    {{- range $k, $v := .Function.Arguments }} {{ $k }}={{ $v }}{{ break }}{{ end }}{{ end }}{{ or .ToolName "." }}
{{ end }}{{ $.Think }} {{ currentDate }} {{ yesterdayDate }}"""


def rendered(source, messages, tools=None, think=None):
    variables = {"messages": checked_messages(messages), "tools": tools, "add_generation_prompt": True}
    variables |= {"bos_token": "<bos>"} | ({} if think is None else {"enable_thinking": think})
    return Template(source).render(variables, 10)


@pytest.mark.parametrize("template", [EXCHANGES, TURNS, "{{ .System }} {{ .Prompt }}"], ids=range(3))
def test_the_prompts_are_ollamas(ollama, small_model, template):
    ollama.create("base", f"FROM {small_model}")
    ollama.call("create", model="templated", template=template, **{"from": "base"})
    cases = [(chat, {}) for chat in (*CHATS, [ASKED, ANSWERED])]
    if template == TURNS:
        cases += [([ASKED, CALLED, RESULT, RESULT], {"tools": [TOOL]}), ([ASKED], {"think": False})]
        cases += [([ASKED, said("assistant", "So.", thinking="Hm"), ASKED], {"think": True})]
    for chat, fields in cases:
        assert rendered(to_jinja(template), chat, **fields) == ollama.prompt("templated", chat, **fields)


@pytest.mark.parametrize("size", ["small", "large"])
def test_gemma_4s_prompts_are_those_of_ollamas_renderer(ollama, small_model, size):
    ollama.create("gemma", f"FROM {small_model}\nRENDERER gemma4-{size}\nPARSER gemma4")
    source, one_type = with_template({}, "", f"gemma4-{size}")[TEMPLATE_KEY], {"a": PROPERTIES["a"]}
    tool = TOOL | {"function": TOOL["function"] | {"parameters": PARAMETERS | {"properties": one_type}}}
    for chat in (*CHATS[:2], [ASKED, CALLED, RESULT, ANSWERED, ASKED]):
        for fields in ({"think": False}, {"think": True, "tools": [tool]}):
            assert rendered(source, chat, **fields) == ollama.prompt("gemma", chat, **fields)


def test_a_modelfile_is_followed_as_ollama_follows_it(ollama, small_model):
    modelfile = f'FROM {small_model}\nSYSTEM Be brief.\nMESSAGE user Hi\nMESSAGE assistant Yes\nTEMPLATE """{TURNS}"""'
    ollama.create("me/Tuned:v1", modelfile + '\nPARAMETER stop "a b"\nPARAMETER top_p 0.5\nPARAMETER num_ctx 512')
    llm = ferrule.LLM("me/tuned:V1")
    assert llm.detokenize(llm.prompt_ids([ASKED])) == ollama.prompt("me/Tuned:v1", [ASKED])
    assert llm.preset.options == {"stop": ["a b"], "top_p": 0.5}
    assert {each.name: each.digest for each in catalog.models() if each.origin == "ollama"} == {
        each["name"]: each["digest"] for each in ollama.call("tags")["models"]
    }


def test_a_stored_template_takes_the_place_of_the_files_and_quoted_markers_stay_text(ollama_store, small_model):
    add_model(ollama_store, "old:latest", small_model, template=EXCHANGES)
    llm = ferrule.LLM("old")
    ids = llm.prompt_ids([SYSTEM, said("user", "<|endoftext|>"), ANSWERED, said("user", "Why?")])
    assert llm.detokenize(ids) == "S: Be brief.\r\nU: <|endoftext|>\nA: So.<|endoftext|>\nU: Why?\nA:"
    assert ids.count(257) == 1


def test_tools_are_written_as_json_and_nothing_of_their_schemas_is_lost():
    tool = TOOL | {"function": {"name": "add", "parameters": {"properties": {"a": {"minimum": 1}}}}}
    source = to_jinja("{{ range .Tools }}{{ .Function }}{{ end }}{{ len .Messages }}")
    assert rendered(source, [ASKED], [tool]) == '{"name":"add","parameters":{"properties":{"a":{"minimum":1}}}}1'


@pytest.mark.parametrize(
    "template",
    [
        "<|tool|>{{ .Tools }}<|/tool|>{{ range .Messages }}{{ .Content }}{{ end }}",
        '{{ range .Tools }}{{ . }}{{ end }}<tool_call>{"arguments": {}}{{ range .Messages }}{{ .Content }}{{ end }}',
        EXCHANGES,
    ],
    ids=["in Phi's markup", "in that of Hermes", "with no place for them"],
)
def test_tools_reach_the_prompt_once(ollama_store, small_model, template):
    add_model(ollama_store, "handy:latest", small_model, template=template)
    llm = ferrule.LLM("handy", "reference")
    assert llm.detokenize(llm.prompt_ids([ASKED], tools=[TOOL])).count("Adds") == 1


@pytest.mark.parametrize("today", ["2028-03-01", "2027-03-01", "2027-01-01", "2027-05-01", "2027-12-10"])
def test_yesterday(today):
    day = datetime.date.fromisoformat(today)
    variables = {"messages": [ASKED], "strftime_now": day.strftime}
    assert Template(to_jinja("{{ yesterdayDate }}")).render(variables, 10) == str(day - datetime.timedelta(1))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"template": '{{ define "a" }}{{ end }}'}, "`define`"),
        ({"template": "{{ .Prompt | html }}"}, "`html`"),
        ({"template": "{{ if .Prompt }}"}, "without its `end`"),
        ({"template": "{{ $who }}"}, r"\$who"),
        ({"template": "{{ " + "(" * 999 + " }}"}, "32 levels"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "novel"}}, "renderer 'novel'"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(ollama_store, small_model, tmp_path, home, layers, cause):
    with ferrule.gguf.open(small_model) as file:
        untemplated = {key: value for key, value in file.typed_metadata.items() if key != TEMPLATE_KEY}
        ferrule.gguf.write(tmp_path / "bare.gguf", untemplated, file.tensors)
    add_model(ollama_store, "odd:latest", tmp_path / "bare.gguf" if "config" in layers else small_model, **layers)
    llm = ferrule.LLM("odd", "reference")
    with pytest.raises(ferrule.Error, match=cause):
        llm.chat([ASKED])
    assert llm.generate("Once", 1).tokens
    if "config" not in layers:
        with pytest.raises(ferrule.Error, match=cause):
            catalog.create("new", source="odd", **layers)


def test_a_renderer_gives_way_to_the_files_own_template(ollama_store, small_model):
    add_model(ollama_store, "own:latest", small_model, template="{{ .Prompt }}", config={"renderer": "qwen3.5"})
    assert ferrule.LLM("own").prompt_ids([ASKED]) == ferrule.LLM(small_model).prompt_ids([ASKED])


WORDS = 'if else end range with break $a := = , | ( ) . $ .Messages .Content len eq index slice 0 -1 "\\x" "a" ` }} {{'


@given(st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=6).map(" ".join), max_size=5))
def test_any_template_renders_or_is_refused(actions):
    with contextlib.suppress(ferrule.Error):
        assert isinstance(rendered(to_jinja("".join(f"{{{{ {each} }}}}" for each in actions)), [ASKED]), str)
