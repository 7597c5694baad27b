"""From a prompt and its options to the tokens that the model reads, and the way that its reply is read and guided."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from ferrule.api.prompts import Prompt, checked_ids, fitting, is_chat
from ferrule.base.errors import Error
from ferrule.runtime.constraint import Compiler
from ferrule.runtime.generation import Prepared
from ferrule.runtime.options import Options, TemplateNames
from ferrule.store.model import Preset
from ferrule.text.chat import ChatPrompt, ChatTemplate
from ferrule.text.form import Form
from ferrule.text.grammar import Structure, parts_alone, reply_grammar
from ferrule.text.history import SYSTEM_ROLES
from ferrule.text.messages import Message
from ferrule.text.reader import ChatReader, Reader
from ferrule.text.stream import TextStream
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import Toolbox


class Prompter:
    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, context: int, preset: Preset) -> None:
        self._metadata, self._tokenizer, self._context, self._preset = metadata, tokenizer, context, preset
        self._compiler = Compiler(tokenizer)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._metadata, self._tokenizer)

    def encode(self, prompt: Prompt, options: Options) -> ChatPrompt:
        if is_chat(prompt):
            toolbox = Toolbox.of(options.tools, options.tool_choice, options.parallel_tool_calls)
            messages = self._preset.conversation(cast(Sequence[Message], prompt))
            return self.template.prompt(messages, toolbox, options.think, continues=options.continue_final_message)
        for name in TemplateNames.__annotations__:
            if (value := getattr(options, name)) and value not in ("auto", "none"):
                raise Error(f"{name} needs messages, which go through the chat template. This prompt is raw.")
        tokenizer = self._tokenizer
        ids = tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else checked_ids(prompt, tokenizer.size)
        return ChatPrompt(ids, Form(place="answer"))

    def prepare(self, prompt: Prompt, options: Options, count: int = 1) -> list[Prepared]:
        """For so many replies. The prompt is tokenized once, and its grammar compiled once."""
        tokenizer, stop = self._tokenizer, () if options.stop is None else options.stop
        structure = Structure.of(options.schema, options.regex, options.grammar)
        ids, form = self.encode(prompt, options)
        length = len(ids)
        if options.truncate and length > self._context:
            ids = self._truncated(prompt, ids, options)
        form, constraint = replace(form, structured=structure is not None), None
        fitting(ids, self._context)
        if form.enforced:
            if options.ignore_eos:
                raise Error(
                    "ignore_eos cannot go with a schema, regex, grammar or enforced tool, which ends the reply."
                )
            if is_chat(prompt) and form.place == "answer" and (structure or form.toolbox.required):
                raise Error("A message that is continued cannot be kept to a schema, regex, grammar or required tool.")
            if structure and (form.reasoning or form.toolbox.tools):  # they would hide that no answer is possible
                self._compiler.compile(
                    reply_grammar(tokenizer, Form(), structure), parts_alone(tokenizer, Form(), structure)
                )
            grammar = reply_grammar(tokenizer, form, structure)
            constraint = self._compiler.compile(grammar, parts_alone(tokenizer, form, structure))

        def reader() -> Reader:
            if form.reasoning or form.toolbox.tools:
                return ChatReader(tokenizer, stop, form)
            return Reader(TextStream(tokenizer, stop, continues=form.place == "answer"))

        constraints = [constraint, *(constraint and constraint.copy() for _ in range(count - 1))]
        suppressed = self._suppressed(form, options)
        return [Prepared(ids, reader(), each, suppressed, length - len(ids)) for each in constraints]

    def _suppressed(self, form: Form, options: Options) -> tuple[int, ...]:
        """A template may have no switch for thinking, but the model cannot begin without its marker."""
        if options.think is not False or not form.reasoning or form.place != "start" or form.enforced:
            return ()
        opening, tokenizer = form.reasoning.opening, self._tokenizer
        return tuple(
            each.ids[text]
            for each in (tokenizer.controls, tokenizer.added)
            for _, text in each.find(opening)
            if text.strip()
        )

    def _truncated(self, prompt: Prompt, ids: list[int], options: Options) -> list[int]:
        """It leaves room for `max_tokens`, but for no more than a quarter of the context."""
        quarter = self._context // 4
        room = self._context - (quarter if options.max_tokens is None else min(options.max_tokens, quarter))
        if not is_chat(prompt):
            kept = int(ids[0] == self._tokenizer.bos and room > 1)
            return ids[:kept] + ids[kept - room :]
        # Whole turns go, oldest first, and then the oldest steps of the last. System messages and the question stay.
        messages = cast(Sequence[Message], prompt)
        roles = [message["role"] for message in messages]
        question = max((i for i, role in enumerate(roles) if role == "user"), default=-1)
        cuts = [i for i, role in enumerate(roles) if role == ("user" if i <= question else "assistant")]

        def shortened(cut: int) -> list[int]:
            kept = [each for i, each in enumerate(messages) if i >= cut or i == question or roles[i] in SYSTEM_ROLES]
            return self.encode(kept, options).ids

        if not cuts:
            return ids
        return shortened(cuts[bisect.bisect_left(cuts[:-1], True, key=lambda cut: len(shortened(cut)) <= room)])
