"""Replies on the terminal, one at a time or as a chat."""

import contextlib
import re
import sys

from ferrule.api.llm import LLM
from ferrule.base.errors import Error
from ferrule.cli.display import note
from ferrule.runtime.options import OptionNames
from ferrule.runtime.replies import Piece

_HELP = "Enter sends, and Alt-Enter starts a new line. Ctrl-C stops a reply. /clear starts afresh. /bye or Ctrl-D ends."
_STEERS_A_TERMINAL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    def __init__(self, llm: LLM, options: OptionNames, *, system: str | None, raw: bool, verbose: bool) -> None:
        self._llm, self._options, self._raw, self._verbose = llm, options, raw, verbose
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def answer(self, text: str) -> None:
        """Print the reply as it comes. What was printed joins the history, also if it is interrupted."""
        question = {"role": "user", "content": text}
        pieces = self._llm.stream(text if self._raw else [*self._opening, *self._turns, question], **self._options)
        reply = {"role": "assistant", "content": ""}
        self._turns += [question, reply]
        try:
            with contextlib.closing(pieces):
                for piece in pieces:
                    reply["content"] += piece.text
                    print(
                        _STEERS_A_TERMINAL.sub("", piece.text) if sys.stdout.isatty() else piece.text,
                        end="",
                        flush=True,
                    )
        finally:
            print(flush=True)
        self._report(piece)

    def _report(self, last: Piece) -> None:
        usage = last.usage
        assert usage
        if last.finish_reason == "length" and usage.total_tokens > self._llm.context:
            note(f"The reply was cut short: the context of {self._llm.context} tokens is full.")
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
            self._llm.prompt_ids(
                [*self._opening, {"role": "user", "content": "Hello"}]
            )  # fail before anything is typed
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(">>> ", key_bindings=keys, output=create_output(sys.stderr))
        note(_HELP)
        while True:
            try:
                if not self._take(session.prompt()):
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
                self._turns.clear()
            case command if re.fullmatch(r"/(help|\?|set|show|load|save)(\s.*)?", command):  # the others are Ollama's
                note(_HELP)
            case "":
                pass
            case _:
                self.answer(line)
        return True
