"""Text to token ids and back."""

import logging
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ferrule.base.errors import Error
from ferrule.text import bpe, wordpiece
from ferrule.text.markers import Markers, Part
from ferrule.text.vocabulary import BYTE_TOKEN, SPACE_MARK, TokenType, Vocabulary

MAX_CHARACTERS = 1 << 23  # about two million tokens
MAX_WORD = 1 << 21  # the library's pattern matcher gives up on a word a few times longer

_log = logging.getLogger(__name__)

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_LETTERS = [chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_LETTER_BYTES = {letter: byte for byte, letter in enumerate(BYTE_LETTERS)}

_MARKER_TYPES = frozenset((TokenType.CONTROL.value, TokenType.USER_DEFINED.value))
_SILENT_TYPES = frozenset((TokenType.CONTROL.value, TokenType.UNUSED.value))


class Tokenizer:
    """Byte-level BPE, SentencePiece or WordPiece, from GGUF metadata. Any number of threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = vocabulary = Vocabulary(metadata)
        self.size = len(vocabulary.tokens)
        self.bos = vocabulary.bos
        self.stop_ids = vocabulary.stop_ids
        # The special tokens before and after a text that is embedded, and between a query and its document.
        self.opening: list[int] = vocabulary.opening
        self.closing: list[int] = vocabulary.closing
        self.between: list[int] = vocabulary.between
        self.controls = Markers(vocabulary.controls)
        self._types = vocabulary.types.tobytes()  # quicker to index than an array
        self._pieces: dict[int, bytes] = {}
        added = () if vocabulary.wordpiece else vocabulary.texts_of(TokenType.USER_DEFINED).values()
        self.added = Markers({self.piece(token).decode(errors="replace"): token for token in added})
        self._encoder = (wordpiece.load_encoder if vocabulary.wordpiece else bpe.load_encoder)(vocabulary)
        self._known_bytes = bytes(
            byte
            for letter, byte in _LETTER_BYTES.items()
            if not vocabulary.byte_level or self._encoder.token_to_id(letter) is not None
        )

    def encode(self, text: str) -> list[int]:
        """Plain text: no BOS is added, and the text of a control token stays text."""
        return self.encode_inputs([text])[0]

    def encode_inputs(self, texts: Sequence[str]) -> list[list[int]]:
        """Many plain texts at once, each as `encode` gives it."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise Error(f"Texts must be a list of strings, not {type(texts).__name__}.")
        return self._encode([[_checked(text)] for text in texts])

    def encode_marked(self, text: str) -> list[int]:
        """Control tokens are parsed, and no BOS is added."""
        return self._encode([self.controls.split(_checked(text))])[0]

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt: control tokens are parsed, and it begins with BOS if the model asks for that."""
        return self.encode_parts(self.controls.split(_checked(text)))

    def encode_parts(self, parts: Sequence[Part], restore: Callable[[str], str] = str) -> list[int]:
        """A prompt that is already cut into control tokens and the plain text between them.

        `restore` changes that text once the added tokens, too, have been found in it.
        """
        ids = self._encode([[_checked(part) if isinstance(part, str) else part for part in parts]], restore)[0]
        first = next((part for part in parts if not isinstance(part, str) or part.strip()), None)
        return ids if self.bos in (first, *ids[:1]) else self.opening + ids

    def encode_fragment(self, text: str) -> list[int]:
        """Plain text from the middle of another, before which SentencePiece puts no space."""
        ids: list[int] = []
        for part in self.added.split(text):
            if isinstance(part, str):
                marked = part.replace(" ", SPACE_MARK) if self.vocabulary.sentencepiece else part
                ids += self._encoder.encode(marked, add_special_tokens=False).ids
            else:
                ids.append(part)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are shown as their text, and bytes that are not UTF-8 as U+FFFD."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise Error("Token ids must be a sequence of integers.") from None
        pieces = []
        spaced = self.vocabulary.space_first
        for token in tokens:
            piece, spaced = self.spell(token, spaced)
            pieces.append(piece)
        return b"".join(pieces).decode(errors="replace")

    def spell(self, token: int, spaced: bool) -> tuple[bytes, bool]:
        """A token's bytes within a text, and `spaced` for the next: whether encoding put a space of its own there."""
        piece = self.piece(token)
        if self._types[token] in _MARKER_TYPES and not self.vocabulary.wordpiece:
            return piece, self.vocabulary.space_after_marker
        return piece.removeprefix(b" ") if spaced else piece, False

    def piece(self, token: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._read_piece(token)
        return piece

    def is_silent(self, token: int) -> bool:
        """Whether a token has no place in a reply's text: most control tokens, and padding of the vocabulary."""
        return self._types[self._in_range(token)] in _SILENT_TYPES and token not in self.vocabulary.shown_controls

    def without_text(self) -> list[int]:
        """The control tokens, and padding of the vocabulary."""
        return [token for token, kind in enumerate(self._types) if kind in _SILENT_TYPES]

    def pieces(self) -> list[bytes]:
        """Every token's, without keeping them."""
        return [self._read_piece(token) for token in range(self.size)]

    def _in_range(self, token: int) -> int:
        if not 0 <= token < self.size:
            raise Error(f"Token id {token} is outside this model's vocabulary, which runs from 0 to {self.size - 1}.")
        return token

    def _read_piece(self, token: int) -> bytes:
        text = self.vocabulary.tokens[self._in_range(token)]
        control = self._types[token] in _SILENT_TYPES
        if self.vocabulary.wordpiece:
            return wordpiece.spelling(text, control=control).encode()
        if control:
            return text.encode()
        if self.vocabulary.sentencepiece:
            return bytes.fromhex(text[3:5]) if BYTE_TOKEN.fullmatch(text) else text.replace(SPACE_MARK, " ").encode()
        if self._types[token] == TokenType.USER_DEFINED or not _LETTER_BYTES.keys() >= set(text):
            return text.encode()
        return bytes(_LETTER_BYTES[letter] for letter in text)

    def _encode(self, inputs: Sequence[Sequence[Part]], restore: Callable[[str], str] = str) -> list[list[int]]:
        cuts = [self._cut(parts) for parts in inputs]
        texts = [
            self._prepare(restore(part), first=index == 0)
            for cut in cuts
            for index, part in enumerate(cut)
            if isinstance(part, str)
        ]
        self._report_unknown_bytes("".join(texts))
        # Unlike `encode`, this call lets other threads run meanwhile.
        encodings = iter(self._encoder.encode_batch_fast(texts, add_special_tokens=False))
        return [
            [token for part in cut for token in (next(encodings).ids if isinstance(part, str) else (part,))]
            for cut in cuts
        ]

    def _cut(self, parts: Sequence[Part]) -> Sequence[Part]:
        """The added tokens, too, become parts of their own."""
        cut: list[Part] = []
        for part in self._stripped(parts):
            cut += self.added.split(part) if isinstance(part, str) else (part,)
        return self._stripped(cut)

    def _stripped(self, parts: Sequence[Part]) -> Sequence[Part]:
        """Without the white space that some tokens swallow."""
        if len(parts) < 2:
            return parts
        kept = []
        for before, part, after in zip([None, *parts], parts, [*parts[1:], None], strict=False):
            if isinstance(part, str):
                part = part.lstrip() if before in self.vocabulary.strip_after else part
                part = part.rstrip() if after in self.vocabulary.strip_before else part
            if part != "":
                kept.append(part)
        return kept

    def _prepare(self, text: str, *, first: bool) -> str:
        if not self.vocabulary.sentencepiece:
            return text
        spaced = self.vocabulary.space_first if first else self.vocabulary.space_after_marker
        return SPACE_MARK * spaced + text.replace(" ", SPACE_MARK)

    def _report_unknown_bytes(self, text: str) -> None:
        if unknown := text.encode().translate(None, self._known_bytes):
            _log.warning(
                "This model has no token for some bytes of the text (%s). They are left out, as in transformers.",
                ", ".join(f"0x{byte:02X}" for byte in sorted(set(unknown))),
            )


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise Error(f"Text must be a str, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise Error(f"The text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Pass it in parts.")
    if len(text) > MAX_WORD and max(map(len, text.split()), default=0) > MAX_WORD:
        raise Error(f"The text has more than {MAX_WORD:,} characters in a row with no white space. Pass it in parts.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(
            f"The text holds half a character, the lone surrogate U+{ord(text[error.start]):04X}. "
            "Check that it is UTF-8 and was not cut inside a character."
        ) from None
    return text
