"""Timing a model through its public interface, sampling included."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np

from ferrule.api.llm import LLM
from ferrule.base.errors import Error
from ferrule.runtime.scheduler import WORTH_A_SNAPSHOT


@dataclass(frozen=True)
class Workload:
    """`parallel` requests at once, each on top of `depth` tokens that are already cached."""

    depth: int = 0
    parallel: int = 1
    temperature: float = 0

    def prompt_rate(self, llm: LLM, tokens: int) -> float:
        """Tokens a second, for prompts that no cache has seen."""
        return self.rate(llm, tokens, 1)

    def generation_rate(self, llm: LLM, tokens: int) -> float:
        """Tokens a second, with no speculation."""
        return self.rate(llm, 1, tokens)

    def rate(self, llm: LLM, prompt: int, generate: int) -> float:
        """Of all the tokens that pass through the model."""
        if (needed := self.depth + prompt + generate - 1) > llm.context:
            raise Error(f"This run needs {needed} tokens of context, and the model has {llm.context}. Set --context.")
        prompts = np.random.default_rng().integers(llm.vocabulary_size, size=(self.parallel, self.depth + prompt))
        if self.depth:
            llm.generate_many(prompts[:, : self.depth], max_tokens=0)
        start = perf_counter()
        replies = llm.generate_many(
            prompts, max_tokens=generate, temperature=self.temperature, ignore_eos=True, speculate=False
        )
        seconds = perf_counter() - start
        if self.depth > WORTH_A_SNAPSHOT and any(reply.usage.cached_tokens < self.depth for reply in replies):
            raise Error("The cache cannot keep that many tokens between requests. Lower --depth or --parallel.")
        return sum(reply.usage.total_tokens - reply.usage.cached_tokens - 1 for reply in replies) / seconds
