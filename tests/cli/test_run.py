import json
import os
import subprocess
import sys

import pytest
from support.command_line import PROGRAM, invoke, spawn
from support.models import SMOL

import ferrule

QUESTION = "What is the capital of France?"


def test_a_hub_model_answers_and_then_starts_offline():
    first = spawn("run", SMOL, QUESTION, "--max-tokens", 12, stdin=subprocess.DEVNULL)
    assert first.returncode == 0 and "Paris" in first.stdout
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    again = spawn("run", SMOL, "--max-tokens", 12, input=f"\ufeff{QUESTION}\r\n", env=offline, encoding="utf-8")
    assert (again.stdout, again.stderr) == (first.stdout, "")


def test_options_and_piped_input_reach_the_model(small_model):
    llm, options = ferrule.LLM(small_model), {"max_tokens": 30, "temperature": 2, "seed": 4, "top_k": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    environment = {"env": os.environ | {"PYTHONIOENCODING": "utf-8"}, "encoding": "utf-8", "input": "b\n"}
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "one two\n\nb"}]
    for arguments, prompt in ((["--system", "s"], messages), (["--raw"], "one twob\n")):
        printed = spawn("run", small_model, "one", "two", *arguments, *flags, **environment).stdout
        assert printed.splitlines() == (llm.generate(prompt, **options).text + "\n").splitlines()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "prompt is empty"),
        (["hi", "--top-p", "7"], "top_p must be"),
        (["hi", "--logit-bias", "x=1"], "token id and a number"),
        (["hi", "--raw", "--system", "s"], "--system needs"),
        (["hi", "--schema", __file__], "is not valid JSON"),
        (["hi", "--tools", "absent.json"], "absent.json"),
        (["hi", "--think"], "needs a model that thinks"),
        (["hi", "--device", "gpu"], "Unknown device"),
        (["a long prompt", "--context", "4"], "context holds 4"),
    ],
)
def test_mistakes_end_in_a_message(small_model, arguments, message):
    result = spawn("run", small_model, *arguments, stdin=subprocess.DEVNULL)
    assert (
        result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr and not result.stdout
    )


def test_a_schema_and_tools_come_from_files(tmp_path):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=1), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "weather", "parameters": schema}]))
    answer = invoke("run", SMOL, QUESTION, "--schema", tmp_path / "schema.json", "--max-tokens", 40)
    assert json.loads(answer.stdout) == {"city": "Paris"}
    flags = "--tools", tmp_path / "tools.json", "--tool-choice", "weather", "--max-tokens", 40
    call = invoke("run", SMOL, "What is the weather in Paris?", *flags)
    assert call.stdout == '{"name": "weather", "arguments": {"city": "Paris"}}\n'


def test_reasoning_goes_to_standard_error(small_model, tmp_path):
    template = "{{ messages[0].content }}{{ '<think>' if enable_thinking is not false else '<think></think>' }}"
    invoke("edit", small_model, thinker := tmp_path / "thinker.gguf", "--set", f"tokenizer.chat_template={template}")
    flags = "hi", "--logit-bias", f"{ferrule.LLM(small_model).tokenize('a')[0]}=1000", "--max-tokens", 3
    thought, plain = (invoke("run", thinker, *flags, switch) for switch in ("--think", "--no-think"))
    assert (thought.stdout, thought.stderr, plain.stdout, plain.stderr) == ("\n", "aaa\n\n", "aaa\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_chat_edits_lines_remembers_and_survives_ctrl_c():
    import pexpect

    arguments = [
        *PROGRAM[1:],
        "run",
        SMOL,
        "--verbose",
        "--logit-bias",
        "2=-inf",
        "--logit-bias",
        "0=-inf",
        "--stop",
        "Paris",
    ]
    chat = pexpect.spawn(PROGRAM[0], arguments, encoding="utf-8", timeout=120, env=os.environ | {"TERM": "xterm"})
    chat.expect(">>>")
    chat.send("Count: one, two, three,\r")
    chat.expect(r"(?s)\r\n.{300}")  # it can never end this reply by itself
    chat.sendintr()
    chat.expect(">>>")
    chat.send("/clear\r")
    chat.expect(r"(?s)/clear.*>>>")
    chat.send("is the capital of France?\x01What \r")  # Ctrl-A goes to the start of the line
    chat.expect("The capital of France is")
    chat.expect(r"prompt: 37 tokens")
    chat.expect(">>>")
    chat.send("And once more, the capital of France?\r")
    chat.expect(r"prompt: \d+ tokens \(4\d cached\)")
    chat.expect(">>>")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_a_reply_imports_no_library_that_it_does_not_need(small_model):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = spawn("run", small_model, "hi", "--temp", 1, "--max-tokens", 1, stdin=subprocess.DEVNULL, env=environment)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "numpy" in imported
    assert not imported & {"fastapi", "gguf", "huggingface_hub", "llguidance", "prompt_toolkit", "rich", "torch"}


def test_bench_reports_both_rates(small_model):
    flags = "--prompt", 20, "--generate", 5, "--depth", 70, "--parallel", 3, "--repeats", 2
    report = json.loads(invoke("bench", small_model, *flags, "--json").stdout)
    assert (report["prompt"]["tokens"], report["generate"]["tokens"], report["depth"]) == (20, 5, 70)
    assert all(
        len(report[name]["runs"]) == 2 and report[name]["tokens_per_second"] > 0 for name in ("prompt", "generate")
    )
    with pytest.raises(ferrule.Error, match="needs 2000 tokens of context"):
        invoke("bench", small_model, "--prompt", 2000)
