"""`ferrule run`."""

import json
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.base.errors import Error
from ferrule.cli.arguments import Draft, Model, assignment, repeated
from ferrule.cli.display import note, read_text
from ferrule.cli.loading import Loading, with_loading


def _option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, show_default=False)


@with_loading
def run(
    command: typer.Context,
    model: Model,
    prompt: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without one, chat. Piped input is added to it.")
    ] = None,
    raw: Annotated[bool, _option("Continue the prompt as it is, with no chat template.", "--raw")] = False,
    system: Annotated[str | None, _option("The system message.")] = None,
    max_tokens: Annotated[int | None, _option("The longest reply. By default, up to the end of the context.")] = None,
    temperature: Annotated[float, _option("0, the default, takes the likeliest token.", "--temperature", "--temp")] = 0,
    top_k: Annotated[int, _option("Sample among this many of the likeliest tokens.")] = 0,
    top_p: Annotated[float, _option("Sample among the likeliest tokens that add up to this probability.")] = 1,
    min_p: Annotated[float, _option("Skip tokens under this fraction of the likeliest one's probability.")] = 0,
    repeat_penalty: Annotated[float, _option("Above 1, discourage recent tokens.")] = 1,
    repeat_last_n: Annotated[int, _option("How many tokens count as recent: 64 by default, and -1 for all.")] = 64,
    presence_penalty: Annotated[float, _option("Lower the logit of each token that the reply has used.")] = 0,
    frequency_penalty: Annotated[float, _option("The same, for each time that it was used.")] = 0,
    logit_bias: Annotated[list[str] | None, repeated("ID=AMOUNT", "Add to a token's logit.")] = None,
    seed: Annotated[int | None, _option("The same seed gives the same reply.")] = None,
    stop: Annotated[list[str] | None, repeated("TEXT", "End the reply before this text.")] = None,
    ignore_eos: Annotated[bool, _option("Go on past the end of the model's turn.", "--ignore-eos")] = False,
    speculate: Annotated[bool, _option("Guess ahead, which is faster. The reply is the same either way.")] = True,
    schema: Annotated[Path | None, _option("A file with a JSON Schema, which the reply keeps to.")] = None,
    regex: Annotated[str | None, _option("A regular expression, which the whole reply matches.")] = None,
    grammar: Annotated[Path | None, _option("A file with a grammar in GBNF, which the reply keeps to.")] = None,
    tools: Annotated[Path | None, _option("A file with a JSON list of tools. Calls are printed as JSON.")] = None,
    tool_choice: Annotated[str | None, _option("auto, none, required, or the name of the tool to call.")] = None,
    think: Annotated[
        bool | None, _option("Whether to reason first. By default, as the model's template has it.")
    ] = None,
    verbose: Annotated[bool, _option("Report each reply's token counts and speed.", "--verbose")] = False,
    draft: Draft = None,
    *,
    loading: Loading,
) -> None:
    """Answer a prompt, or chat."""
    from ferrule.cli.conversation import Conversation
    from ferrule.runtime.options import OptionNames, Options
    from ferrule.text.grammar import Structure
    from ferrule.text.tools import Toolbox

    if raw and system is not None:
        raise Error("--system needs the chat template, which --raw leaves out. Put the text in the prompt instead.")
    options = OptionNames(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        repeat_last_n=repeat_last_n,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=dict(map(_bias, logit_bias or [])),
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
        speculate=speculate,
        schema=_json_in(schema) if schema else None,
        regex=regex,
        grammar=_text_in(grammar) if grammar else None,
        tools=_json_in(tools) if tools else None,
        tool_choice=tool_choice,
        think=think,
    )
    Options.of(options, vocabulary=sys.maxsize)  # a slip should not cost a download first
    Structure.of(options["schema"], regex, options["grammar"])
    Toolbox.of(options["tools"], tool_choice, parallel=True)
    typed = sys.stdin is not None and sys.stdin.isatty()
    text, piped = " ".join(prompt or []), "" if typed or sys.stdin is None else _piped_text(raw)
    text = text + piped if raw else "\n\n".join(part for part in (text, piped.strip("\n")) if part.strip())
    if not text and (prompt or not typed):
        raise Error("The prompt is empty. Give one as an argument, pipe one in, or run this in a terminal to chat.")
    with loading.open(model, draft) as llm:
        for name in llm.preset.options:  # a stored model's parameters come before this command's defaults
            if getattr(command.get_parameter_source(name), "name", None) == "DEFAULT":
                del options[name]  # type: ignore[misc]
        conversation = Conversation(llm, options, system=system, raw=raw, verbose=verbose)
        if text:
            conversation.answer(text)
        else:
            conversation.chat()


def _piped_text(raw: bool) -> str:
    from ferrule.text.tokenizer import MAX_CHARACTERS

    # A pipe that a parent process merely left open would otherwise look like a hang.
    hint = threading.Timer(3, note, ["Reading the prompt from standard input, until it is closed."])
    hint.start()
    try:
        return read_text(sys.stdin.buffer, "The piped input", MAX_CHARACTERS, keep_line_ends=raw)
    finally:
        hint.cancel()


def _text_in(path: Path) -> str:
    from ferrule.text.tokenizer import MAX_CHARACTERS

    with path.open("rb") as file:
        return read_text(file, str(path), MAX_CHARACTERS)


def _json_in(path: Path) -> Any:
    try:
        value = json.loads(_text_in(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON: {error}.") from None
    if value is None:
        raise Error(f"{path} holds only null.")
    return value


def _bias(text: str) -> tuple[int, float]:
    token, amount = assignment(text, "ID=AMOUNT")
    try:
        return int(token), float(amount)
    except ValueError:
        raise Error(f"--logit-bias takes a token id and a number, such as 504=-2.5, not {text!r}.") from None
