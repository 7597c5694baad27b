"""Replies on the terminal, one at a time or as a chat."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from ferrule.api.llm import LLM
from ferrule.base.errors import Error
from ferrule.cli.display import note
from ferrule.runtime.options import OptionNames
from ferrule.runtime.replies import Piece, Reply, joined

_HELP = "Enter sends, and Alt-Enter starts a new line. Ctrl-C stops a reply. /clear starts afresh. /bye or Ctrl-D ends."
_STEERS_A_TERMINAL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STRUCTURES = "schema", "regex", "grammar"


class Conversation:
    def __init__(self, llm: LLM, options: OptionNames, *, system: str | None, raw: bool, verbose: bool) -> None:
        self._llm, self._options, self._raw, self._verbose = llm, options, raw, verbose
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self._unanswered: list[str] = []  # the tools whose results the next lines are

    def answer(self, text: str) -> None:
        """Print the reply as it comes. What was printed joins the history, also if it is interrupted."""
        question = {"role": "tool" if self._unanswered else "user", "content": text}
        if len(self._unanswered) > 1:
            self._turns.append(question)
            del self._unanswered[0]
            return
        stream = self._llm.stream(text if self._raw else [*self._opening, *self._turns, question], **self._options)
        pieces = [Piece("", [])]
        self._turns.append(question)
        self._unanswered.clear()
        try:
            with contextlib.closing(stream):
                _print_as_they_come(stream, pieces)
        finally:
            self._turns.append({"role": "assistant", "content": joined(pieces).text})
        reply = Reply.of(pieces)
        self._turns[-1], self._unanswered = reply.message, [call.name for call in reply.tool_calls]
        for call in reply.tool_calls:
            arguments = call.arguments if call.parsed is None else call.parsed
            _write(json.dumps({"name": call.name, "arguments": arguments}, ensure_ascii=False) + "\n", sys.stdout)
        self._report(reply)

    def _report(self, reply: Reply) -> None:
        usage = reply.usage
        if reply.finish_reason == "length" and usage.total_tokens > self._llm.context:
            note(f"The reply was cut short: the context of {self._llm.context} tokens is full.")
        elif reply.finish_reason == "length" and any(self._options.get(name) is not None for name in _STRUCTURES):
            note("The reply was cut short, so it may not keep to its form. Raise --max-tokens.")
        if broken := [call.name for call in reply.tool_calls if call.parsed is None]:
            note(f"The arguments for {', '.join(broken)} are cut off or malformed, and are printed as a string.")
        if self._verbose:
            prompt_rate = (usage.prompt_tokens - usage.cached_tokens) / usage.prompt_seconds
            rate = max(usage.completion_tokens - 1, 0) / max(usage.completion_seconds, 1e-9)
            note(
                f"prompt: {usage.prompt_tokens} tokens ({usage.cached_tokens} cached), {prompt_rate:.0f} tokens/s; "
                f"reply: {usage.completion_tokens} tokens, {rate:.1f} tokens/s"
            )

    def chat(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        if not self._raw:
            hello = [*self._opening, {"role": "user", "content": "Hello"}]
            self._llm.prepare(hello, **self._options)  # fail before anything is typed
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(key_bindings=keys, output=create_output(sys.stderr))
        note(_HELP)
        while True:
            try:
                if not self._take(session.prompt(f"result of {self._unanswered[0]}> " if self._unanswered else ">>> ")):
                    return
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except Error as error:
                note(f"Error: {error}")

    def _take(self, line: str) -> bool:
        """False once the user wants to leave."""
        match line.strip().lower():
            case "/bye" | "/exit" | "/quit":
                return False
            case "/clear":
                self._turns, self._unanswered = [], []
            case command if re.fullmatch(r"/(help|\?|set|show|load|save)(\s.*)?", command):  # the others are Ollama's
                note(_HELP)
            case "":
                pass
            case _:
                self.answer(line)
        return True


def _print_as_they_come(stream: Iterable[Piece], pieces: list[Piece]) -> None:
    """Reasoning goes to standard error, so that standard output has only the answer. Each piece joins `pieces`."""
    thinking = False
    try:
        for piece in stream:
            pieces.append(piece)
            _write(piece.reasoning, sys.stderr, dim=True)
            if (thinking := thinking or bool(piece.reasoning)) and (piece.text or piece.finish_reason):
                _write("\n\n", sys.stderr)
                thinking = False
            _write(piece.text, sys.stdout)
    finally:
        if (whole := joined(pieces)).text or not whole.tool_calls:
            print(flush=True)


def _write(text: str, file: TextIO, *, dim: bool = False) -> None:
    if text and file.isatty():
        text = _STEERS_A_TERMINAL.sub("", text)
        text = f"\x1b[2m{text}\x1b[0m" if dim and not os.environ.get("NO_COLOR") else text
    print(text, end="", file=file, flush=bool(text))
