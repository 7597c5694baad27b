"""A language model."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import EllipsisType
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from ferrule.api.loading import (
    CACHE_TYPES,
    CHUNK,
    POOLINGS,
    chosen,
    demand_of,
    devices_for,
    fitting_context,
    load_draft,
    open_model,
    place_model,
)
from ferrule.api.prompter import Prompter
from ferrule.api.prompts import Ids, Prompt, checked_ids, fitting, is_chat
from ferrule.api.request import Request
from ferrule.api.texts import Inputs, Scores, unit_rows
from ferrule.base.errors import Error, whole_number
from ferrule.convert.adapters import Adapter
from ferrule.models.assembly import LONGEST_CONTEXT, Use
from ferrule.runtime.devices import open_devices
from ferrule.runtime.engine import IDLE_TOKENS, Engine
from ferrule.runtime.generation import Generation
from ferrule.runtime.options import ExtraNames, OptionNames, Options, TemplateNames
from ferrule.runtime.replies import Piece, Reply
from ferrule.runtime.task import Scoring
from ferrule.store.resolve import Named, locate
from ferrule.text.chat import TEMPLATE_KEY, has_chat_template
from ferrule.text.messages import Message

_log = logging.getLogger(__name__)
_USES = {
    "generate": "a model for generating text",
    "embed": "a model for embeddings (LLM.embed)",
    "rerank": "a model for reranking (LLM.rerank)",
}


class LLM:
    """A loaded language model. Any number of threads may call it, and their requests are batched together.

    `model` is a GGUF file, a checkpoint folder, `owner/repo[:TYPE]` on the Hugging Face hub, or a stored model, whose
    system prompt, messages and parameters (`preset`) apply unless a call gives its own. `context` is the most
    tokens in one sequence, by default as many as the model was trained on; memory is taken only as they are used.
    `chunk` is the most tokens in one step, which bounds how long a prompt holds up replies under way. `adapters` are
    paths, `LoRA`s or `ControlVector`s. `pooling` ("mean", "cls" or "last") loads any model for `embed`.
    `draft` is a smaller model that guesses ahead. `cache_type` "Q8_0" keeps keys and values in about half the memory.
    `idle_tokens` bounds what the cache keeps of finished requests, which is never over 1 GiB.
    """

    def __init__(
        self,
        model: Named,
        device: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        *,
        chunk: int = CHUNK,
        adapters: Adapter | Iterable[Adapter] = (),
        pooling: str | None = None,
        draft: Named | None = None,
        cache_type: str | None = None,
        idle_tokens: int = IDLE_TOKENS,
    ) -> None:
        backends = open_devices(device, threads)
        chunk, idle_tokens = whole_number("chunk", chunk, 1, 8192), whole_number("idle_tokens", idle_tokens, 0)
        context = None if context is None else whole_number("context", context, 1, LONGEST_CONTEXT)
        pooled, cache_type = chosen("pooling", pooling, POOLINGS), chosen("cache type", cache_type, CACHE_TYPES)
        adapters = adapters if isinstance(adapters, Iterable) and not isinstance(adapters, str) else [adapters]
        stored = locate(model)
        self.path, self.preset, adapters = stored.path, stored.preset, [*stored.adapters, *adapters]
        with open_model(self.path, context, cache_type, pooled, adapters) as opened:
            graph, self.use, settings, self._tokenizer, self._averaged = opened
            self.metadata = self.preset.over(dict(settings.file.metadata))
            trained, demand = settings.count("context_length", context, most=1 << 32), demand_of(opened, chunk, context)
            guesser, promised = (
                (None, {}) if draft is None else load_draft(locate(draft).path, opened, backends, demand, cache_type)
            )
            placement = place_model(opened, device, devices_for(opened, device, backends), demand, promised)
            self.context = fitting_context(placement, settings.context, asked_for=context is not None)
            self._engine = Engine(placement, chunk, guesser, idle_tokens)
        self.device, self._result_width = placement.device, graph.result.size
        self.vocabulary_size = self._tokenizer.size
        self._prompter = Prompter(self.metadata, self._tokenizer, self.context, self.preset)
        if self.context > trained:
            _log.warning("This model was trained on %d tokens of context. Past them its replies degrade.", trained)

    def close(self) -> None:
        """Give the memory back. Requests that are still running fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def capabilities(self) -> frozenset[str]:
        """Any of "chat", "tools" and "thinking"."""
        if self.use != "generate" or not has_chat_template(self.metadata):
            return frozenset()
        return frozenset(["chat", "tools", *["thinking"] * self._prompter.template.renderer.thinks])

    def tokenize(self, text: str, *, bos: bool = False, controls: bool = False) -> list[int]:
        """Unless these ask for it, no BOS is added, and the text of a control token stays plain text."""
        tokenizer = self._tokenizer
        if controls:
            return tokenizer.encode_prompt(text) if bos else tokenizer.encode_marked(text)
        return tokenizer.opening * bos + tokenizer.encode(text)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def prompt_ids(self, prompt: Prompt, **options: Unpack[TemplateNames]) -> list[int]:
        """The tokens that the model is given for a text, ids or messages.

        Text gets BOS if the model asks for it, and its control tokens are parsed. Messages go through the template.
        """
        return self._prompter.encode(prompt, Options.of(options, self.vocabulary_size)).ids

    def logits(self, ids: Ids, first: int = 0) -> NDArray[np.float32]:
        """float32 [len(ids) - first, vocabulary]: what the model expects after each token from number `first` on."""
        self._require("generate")
        tokens = fitting(checked_ids(ids, self.vocabulary_size), self.context)
        task = Scoring(tokens, self.vocabulary_size, whole_number("first", first, 0, len(tokens) - 1))
        self._engine.run([task])
        return task.logits

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | EllipsisType | None = ...,
        temperature: float | EllipsisType = ...,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = Options.ignore_eos,
        speculate: bool = Options.speculate,
        **extra: Unpack[ExtraNames],
    ) -> Reply:
        """Continue a text or ids. Without options: the 64 likeliest tokens, or up to the end of the model's turn."""
        named: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "stop": stop}
        named |= {"ignore_eos": ignore_eos, "speculate": speculate, **extra}
        return self.generate_many([prompt], **named)[0]

    def chat(  # type: ignore[misc]  # `tools` and `schema` may also be given by position
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        schema: Mapping[str, Any] | None = None,
        **options: Unpack[OptionNames],
    ) -> Reply:
        """The assistant's next turn, for messages such as {"role": "user", "content": "Hello"}."""
        if not is_chat(messages):
            raise Error('Messages must be a list of dicts, such as [{"role": "user", "content": "Hello"}].')
        options["tools"], options["schema"] = tools, schema
        return self.generate(messages, **options)

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[OptionNames]) -> list[Reply]:
        """The replies in order, each as it would be alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise Error("generate_many takes a list of prompts. For one prompt, use generate.")
        checked = Options.of(self.preset.beneath(options), self.vocabulary_size)
        tasks = [task for prompt in prompts for task in self._generations(prompt, checked, 1)]
        self._engine.run(tasks)
        return [Reply.of(task.mailbox.take()) for task in tasks]

    def stream(self, prompt: Prompt, **options: Unpack[OptionNames]) -> Generator[Piece, None, None]:
        """The reply in pieces, as it is made. Closing or dropping the iterator cancels it."""
        return iter(self.prepare(prompt, **options))

    def prepare(self, prompt: Prompt, **options: Unpack[OptionNames]) -> Request:
        """Check and tokenize a request without starting it. It can then be read with `async for`, or with `for`."""
        return self.prepare_several(prompt, 1, **options)[0]

    def prepare_several(self, prompt: Prompt, count: int, **options: Unpack[OptionNames]) -> list[Request]:
        """So many requests for one prompt, which is checked once. Each has the `seed` after that of the one before."""
        checked = Options.of(self.preset.beneath(options), self.vocabulary_size)
        tasks = self._generations(prompt, checked, whole_number("count", count, 1))
        return [Request(self._engine, task) for task in tasks]

    def embed(self, texts: Iterable[str], *, normalize: bool = True, truncate: bool = False) -> NDArray[np.float32]:
        """float32 [len(texts), width], each row of length 1 unless `normalize` is off."""
        return self.prepare_embed(texts, normalize=normalize, truncate=truncate).run()

    def prepare_embed(self, texts: Iterable[str], *, normalize: bool = True, truncate: bool = False) -> Scores:
        self._require("embed")
        inputs = Inputs(self._tokenizer, self.context, truncate).alone(texts)
        return Scores(self._engine, inputs, self._result_width, unit_rows if normalize else np.asarray, self._averaged)

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """float32 [len(documents)]: the higher a document's score, the better it answers the query."""
        return self.prepare_rerank(query, documents, truncate=truncate).run()

    def prepare_rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> Scores:
        self._require("rerank")
        template = self.metadata.get(f"{TEMPLATE_KEY}.rerank")
        inputs = Inputs(self._tokenizer, self.context, truncate).paired(query, documents, template)
        return Scores(self._engine, inputs, self._result_width, lambda scores: scores[:, 0])

    def _require(self, use: Use) -> None:
        if self.use != use:
            pooled = ' To embed with it, load it with pooling="mean" or "last".' * (use == "embed")
            raise Error(f"{self.path.name} is {_USES[self.use]}, and cannot {use}.{pooled}")

    def _generations(self, prompt: Prompt, options: Options, count: int) -> list[Generation]:
        self._require("generate")
        seeded = (options if options.seed is None else replace(options, seed=options.seed + n) for n in range(count))
        return [
            Generation(prepared, own, self._tokenizer, self.context)
            for prepared, own in zip(self._prompter.prepare(prompt, options, count), seeded, strict=True)
        ]
