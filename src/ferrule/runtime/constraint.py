"""Keeping a reply to its grammar, with llguidance."""

import copy
import functools
import re
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from ferrule.base.errors import Error
from ferrule.runtime.task import Logits
from ferrule.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_FORCED_BYTES = 1 << 16
_FEW_TOKENS = 256
# A byte of a mask -> what is added to the logits of its eight tokens.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
_STACK_BYTES = 255 << 20  # as much as Windows allows. Only what is used takes memory
_stack_size_lock = threading.Lock()


class Constraint:
    """Where the grammar leaves no choice of text, the tokens are those that the tokenizer would write."""

    def __init__(self, matcher: "LLMatcher", stop_ids: frozenset[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids
        self._mask, self._bias = b"", _BIASES[0]
        self.forced = self._next_forced()

    def copy(self) -> "Constraint":
        """For another reply, which goes on from here by itself."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def finished(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        return self._matcher.is_accepting() if token in self._stop_ids else self._matcher.validate_tokens([token]) == 1

    def allowed_start(self, draft: list[int]) -> list[int]:
        return draft[: self._matcher.validate_tokens(draft)] if draft else draft

    def mask(self, logits: Logits) -> None:
        if (mask := self._matcher.compute_bitmask()) != self._mask:  # within a string it seldom changes
            self._mask, self._bias = mask, _BIASES.take(np.frombuffer(mask, np.uint8), axis=0).ravel()
        self._check()
        logits += self._bias[: len(logits)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.forced = self.forced[1:] or self._next_forced()
        self._check()

    def _next_forced(self) -> list[int]:
        """llguidance spells out a whole run of them, again for each mask, on the thread that all replies share."""
        tokens = self._matcher.compute_ff_tokens()
        if len(tokens) > _FEW_TOKENS and len(self._matcher.compute_ff_bytes()) > MOST_FORCED_BYTES:
            raise Error(f"The grammar dictates more than {MOST_FORCED_BYTES:,} bytes in a row, which is the limit.")
        return tokens

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"The reply could not be kept to its grammar: {_reason(self._matcher.get_error())}")


class Compiler:
    """For one vocabulary, which llguidance indexes when the first grammar comes. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._indexed: LLTokenizer | None = None

    def compile(self, grammar: str, parts: Iterable[tuple[str, str]]) -> Constraint:
        """`parts` are names and grammars, of which the first that fails by itself is blamed."""
        if not (matcher := self._matcher(grammar)).is_error():
            return Constraint(matcher, self._tokenizer.stop_ids)
        failed = ((name, alone) for name, part in parts if (alone := self._matcher(part)).is_error())
        name, matcher = next(failed, ("The grammar of the reply", matcher))
        raise Error(f"{name} cannot be enforced: {_reason(matcher.get_error())}")

    def _matcher(self, grammar: str) -> "LLMatcher":
        import llguidance

        with self._lock:
            if self._indexed is None:
                vocabulary = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
                self._indexed = llguidance.LLTokenizer(vocabulary, eos_token=sorted(self._tokenizer.stop_ids))
        limits = llguidance.LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # for wide objects
        indexed = self._indexed

        def build() -> "LLMatcher":
            matcher = llguidance.LLMatcher(indexed, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # some faults show only now
            return matcher

        return _on_a_deep_stack(build)


def _on_a_deep_stack(build: Callable[[], "LLMatcher"]) -> "LLMatcher":
    """llguidance recurses along each chain of references, and the whole process ends if the stack does."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "ferrule-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                built = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


class _Vocabulary:
    """In the form that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise Error("This model has no token that ends a reply, which structured output needs.")
        self.eos_token_id = min(tokenizer.stop_ids)
        self.tokens = tokenizer.pieces()
        self.special_token_ids = sorted({*tokenizer.without_text(), *tokenizer.stop_ids})
        self._encode: Callable[[str], list[int]] = tokenizer.encode_fragment
        self._of_bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}
        self._cached = functools.lru_cache(1024)(self._spell)

    def __call__(self, text: bytes) -> list[int]:
        return self._cached(text) if len(text) < 256 else self._spell(text)

    def _spell(self, text: bytes) -> list[int]:
        tokens = self._encode(text.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._of_bytes.get(byte, self.eos_token_id) for byte in text]  # the tokenizer has changed the text


def _reason(message: str) -> str:
    """Without its place in a grammar that the caller never saw."""
    message = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+", "", re.split(r"\n +\d+ \| ", message)[0])
    message = " ".join(message.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text fits it").split())
    return message if len(message) < 400 else f"{message[:200]} ... {message[-200:]}"
