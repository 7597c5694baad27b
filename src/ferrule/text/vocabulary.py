"""A model's `tokenizer.*` metadata, checked and given names."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error, unknown_name
from ferrule.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer

T = TypeVar("T")

PREFIX = "tokenizer.ggml."
SPACE_MARK = "\u2581"  # how SentencePiece writes a space
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
MAX_TOKENS = 1 << 22

# Each kind of tokenizer, with the ids that it has where a file does not say.
_DEFAULT_IDS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gemma4": {},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_GEMMA4_AS_GPT2 = ("gemma4", "granite-embed-multi-311m")  # pre-tokenizers under which "gpt2" is not byte-level

# Many files leave these unflagged, or typed as ordinary text.
_TURN_STARTS = {"<|im_start|>", "<start_of_turn>", "<|turn>"}
_TURN_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|END_OF_TURN_TOKEN|>", "<|EOT|>"),
    *("<｜end▁of▁sentence｜>", "<|tool_response>", "<|flush|>", "<|calls|>"),
}
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOS]", "[EOT]"}  # elsewhere these are plain markup
# Without these, the reasoning of a reply would run into its answer.
_HARMONY_MARKUP = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_THINKING_MARKUP = ("[THINK]", "[/THINK]", "<think>", "</think>")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def damaged(problem: str) -> Error:
    return Error(f"The model's tokenizer is damaged: {problem}. Download or convert the model again.")


class Vocabulary:
    """Everything here is cheap to read; merges are checked when the encoder is built."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        model = self._scalar("model", str, None)
        if model is None:
            raise damaged(f"{PREFIX}model is missing")
        if model not in _DEFAULT_IDS:
            raise unknown_name("kind of tokenizer", model, _DEFAULT_IDS)
        if model == "gpt2" and self._scalar("pre", str, None) in _GEMMA4_AS_GPT2:
            model = "gemma4"
        self._default_ids = _DEFAULT_IDS[model]
        self.byte_level = model == "gpt2"
        self.sentencepiece = model in ("llama", "gemma4")
        self.wordpiece = model == "bert"
        self.pre_tokenizer = self._pre_tokenizer() if self.byte_level else PreTokenizer((), adds_bos=True)
        self.ignore_merges = self._scalar("ignore_merges", bool, self.pre_tokenizer.ignore_merges)
        self.composes = self._scalar("normalizer.nfc", bool, False)
        self.lowercases = self._scalar("normalizer.lowercase", bool, self.wordpiece)
        self.strips_accents = self._scalar("normalizer.strip_accents", bool, self.lowercases)
        for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"):
            if self._scalar(key, bool, False) and not self.wordpiece:
                raise Error(f"The model's tokenizer sets {PREFIX}{key}, which Ferrule supports only for WordPiece.")

        self.tokens = self._strings("tokens") or []
        if not 0 < len(self.tokens) <= MAX_TOKENS:
            raise damaged(f"{PREFIX}tokens must hold 1 to {MAX_TOKENS:,} tokens, not {len(self.tokens):,}")
        self.merges = self._strings("merges")
        if self.merges is None and model in ("gpt2", "gemma4"):
            raise damaged(f"{PREFIX}merges is missing")
        self.scores = self._per_token("scores", "iuf", 0.0).astype(np.float64)
        if np.isnan(self.scores).any():
            raise damaged(f"{PREFIX}scores holds NaN")
        types = self._per_token("token_type", "iu", TokenType.NORMAL)
        if types.min() < 0 or types.max() > max(TokenType):
            raise damaged(f"{PREFIX}token_type holds a type outside 0 to {max(TokenType)}")
        self.types = np.maximum(types, TokenType.NORMAL).astype(np.int8)  # 0 is "not stated"

        self.unknown = self._id("unknown")
        self.bos = self._id("cls" if self.wordpiece and self._id("cls") is not None else "bos")
        self.eos = self._id("eos")
        self.padding = self._id("padding")
        # These two kinds always need it, though the first Gemma 4 files said otherwise.
        adds_bos = self._scalar("add_bos_token", bool, self.pre_tokenizer.adds_bos) or model in ("gemma4", "bert")
        self.opening = [self.bos] if adds_bos and self.bos is not None else []
        self.closing, self.between = self._closing_and_between()
        self.stop_ids = self._settle_control_tokens()
        listed = self._numbers("suppress_tokens", "iu", np.empty(0, np.int32)).tolist()
        self.suppressed = [self._checked_id("suppress_tokens", token) for token in listed]  # never to be sampled
        self.controls = self.texts_of(TokenType.CONTROL)
        markup = _HARMONY_MARKUP if "<|channel|>" in self.controls else _THINKING_MARKUP
        self.shown_controls = {self.controls[text] for text in markup if text in self.controls} - self.stop_ids

        scheme = self._scalar("metaspace.prepend_scheme", str, "always")
        if scheme not in ("always", "first", "never"):
            raise damaged(f"{PREFIX}metaspace.prepend_scheme is {scheme!r}")
        # SentencePiece puts a space before the text, and in most models again after each control or added token.
        adds_space = self._scalar("add_space_prefix", bool, model == "llama") and scheme != "never"
        self.space_first = self.wordpiece or (self.sentencepiece and adds_space)
        self.space_after_marker = self.sentencepiece and adds_space and scheme == "always"
        self.strip_before = frozenset(self._ids("lstrip") or ())
        stated = self._ids("rstrip")
        self.strip_after = frozenset(self._phi3_turn_markers() if stated is None else stated)

    def texts_of(self, kind: TokenType) -> dict[str, int]:
        """Text to id for the tokens of one type. Where two share a text, the first has it."""
        return {self.tokens[token]: token for token in np.flatnonzero(self.types == kind)[::-1].tolist()}

    def _closing_and_between(self) -> tuple[list[int], list[int]]:
        """What follows an embedded text, and what parts the two texts of a pair."""
        separator = self._id("seperator")  # GGUF's spelling
        if self.wordpiece:
            closing = between = [separator]
        else:
            ending = [self.eos] if self._scalar("add_eos_token", bool, False) else []
            parting = [separator] if self._scalar("add_sep_token", bool, self.pre_tokenizer.adds_separator) else []
            closing, between = ending or parting, [*ending, *(parting or self.opening)]
        if (stated := self._ids("between")) is not None:
            between = [*stated]
        return [token for token in closing if token is not None], [token for token in between if token is not None]

    def _phi3_turn_markers(self) -> set[int]:
        """They swallow the white space after them, which llama.cpp's files do not record."""
        if not self.sentencepiece or self._metadata.get("general.architecture") != "phi3":
            return set()
        others = (self.bos, self.unknown, self.controls.get("<|endoftext|>"))
        return {token for token in self.controls.values() if token not in others}

    def _settle_control_tokens(self) -> frozenset[int]:
        """Give every control token the type CONTROL, and return those that end a reply."""
        stops = set(self._ids("eos") or ())
        stops |= {token for token in (self.eos, self._id("eot"), self._id("eom")) if token is not None}
        self.types[self.types == TokenType.UNKNOWN] = TokenType.CONTROL
        for token in stops | {self.bos, self.unknown}:
            # A plain word or a newline may end a reply and yet stay text.
            if token is not None and re.fullmatch(r"<.+>|\[.+\]", self.tokens[token]):
                self.types[token] = TokenType.CONTROL
        well_known = _TURN_STARTS | _TURN_ENDS
        self.types[[token for token, text in enumerate(self.tokens) if text in well_known]] = TokenType.CONTROL

        controls = self.texts_of(TokenType.CONTROL)
        endings = _TURN_ENDS | _ENDS_IF_CONTROL
        if "<|return|>" in controls or "<|flush|>" in controls:
            endings.remove("<|end|>")  # there it closes one part of a reply, such as the reasoning
        return frozenset(stops | {controls[text] for text in endings if text in controls})

    def _pre_tokenizer(self) -> PreTokenizer:
        name = self._scalar("pre", str, "default")
        if name == "default":
            raise Error(
                f"The model does not name its pre-tokenizer ({PREFIX}pre), and a guess would give wrong tokens. "
                "Use a newer GGUF file, or the model's original checkpoint."
            )
        if name not in PRE_TOKENIZERS:
            raise unknown_name("pre-tokenizer", name, PRE_TOKENIZERS)
        return PRE_TOKENIZERS[name]

    def _scalar(self, key: str, kind: type, default: T) -> Any | T:
        value = self._metadata.get(PREFIX + key)
        if value is not None and type(value) is not kind:
            raise damaged(f"{PREFIX}{key} must be of type {kind.__name__}, not {type(value).__name__}")
        return default if value is None else value

    def _strings(self, key: str) -> list[str] | None:
        values = self._scalar(key, list, None)
        try:
            "".join(values or ()).encode()
        except (TypeError, UnicodeError):
            raise damaged(f"{PREFIX}{key} must hold UTF-8 strings") from None
        return values

    def _numbers(self, key: str, kinds: str, default: NDArray[Any]) -> NDArray[Any]:
        values = self._metadata.get(PREFIX + key, default)
        if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.kind not in kinds:
            raise damaged(f"{PREFIX}{key} must be an array of {'numbers' if 'f' in kinds else 'integers'}")
        return values

    def _per_token(self, key: str, kinds: str, default: float) -> NDArray[Any]:
        values = self._numbers(key, kinds, np.full(len(self.tokens), default))
        if len(values) != len(self.tokens):
            raise damaged(f"{PREFIX}{key} has {len(values):,} entries for {len(self.tokens):,} tokens")
        return values

    def _ids(self, role: str) -> list[int] | None:
        key = f"{role}_token_ids"
        if PREFIX + key not in self._metadata:
            return None
        return [self._checked_id(key, token) for token in self._numbers(key, "iu", np.empty(0)).tolist()]

    def _id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        token = self._scalar(key, int, self._default_ids.get(role))
        if token in (None, -1, 2**32 - 1):  # older converters wrote -1 for "none"
            return None
        return self._checked_id(key, token)

    def _checked_id(self, key: str, token: Any) -> int:
        if not 0 <= token < len(self.tokens):
            raise damaged(f"{PREFIX}{key} is {token}, but there are {len(self.tokens):,} tokens")
        return token
