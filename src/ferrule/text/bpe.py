"""A BPE vocabulary as an encoder of the `tokenizers` library, kept on disk once it is built.

The encoder knows plain text only: it holds no control token, so no text can come out of it as one.
"""

import hashlib
import json
from typing import Any

import numpy as np

from ferrule.base.files import cached
from ferrule.base.version import __version__
from ferrule.text.pretokenizers import in_linear_time
from ferrule.text.vocabulary import SPACE_MARK, TokenType, Vocabulary, damaged

_LAYOUT = 1  # raise it when `_describe` changes
_LONGEST_PIECE = 1024


def load_encoder(vocabulary: Vocabulary) -> Any:
    import tokenizers
    from tokenizers import normalizers, pre_tokenizers

    encoder = tokenizers.Tokenizer.from_buffer(cached("tokenizers", _key(vocabulary), lambda: _describe(vocabulary)))
    if vocabulary.composes:
        encoder.normalizer = normalizers.NFC()
    if vocabulary.byte_level:
        before, after = (
            [pre_tokenizers.Split(tokenizers.Regex(in_linear_time(pattern)), "isolated") for pattern in patterns]
            for patterns in (vocabulary.pre_tokenizer.patterns, vocabulary.pre_tokenizer.byte_patterns)
        )
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        encoder.pre_tokenizer = pre_tokenizers.Sequence([*before, as_bytes, *after])
    return encoder


def _key(vocabulary: Vocabulary) -> str:
    settings = (__version__, _LAYOUT, vocabulary.sentencepiece, vocabulary.ignore_merges, vocabulary.unknown)
    digest = hashlib.sha256(repr(settings).encode() + vocabulary.types.tobytes() + vocabulary.scores.tobytes())
    for strings in (vocabulary.tokens, vocabulary.merges or []):
        digest.update(hashlib.sha256("\0".join(strings).encode()).digest())
    return digest.hexdigest()


def _describe(vocabulary: Vocabulary) -> bytes:
    """The library's JSON form."""
    pieces = (
        vocabulary.texts_of(TokenType.USER_DEFINED)
        | vocabulary.texts_of(TokenType.BYTE)
        | vocabulary.texts_of(TokenType.NORMAL)
    )
    pairs = _stated_merges(vocabulary, pieces) if vocabulary.merges else _merges_from_scores(vocabulary, pieces)
    model: dict[str, Any] = {"type": "BPE", "ignore_merges": vocabulary.ignore_merges, "vocab": pieces}
    # Merges load a fifth faster as strings, but in that form the library skips any that looks like a file header.
    has_header = any(left.startswith("#version") for left, _ in pairs)
    model["merges"] = pairs if has_header else [" ".join(pair) for pair in pairs]
    if vocabulary.sentencepiece:
        if vocabulary.unknown is None:
            raise damaged("a SentencePiece vocabulary needs an unknown token")
        name = vocabulary.tokens[vocabulary.unknown]
        pieces.setdefault(name, vocabulary.unknown)
        model |= {"byte_fallback": True, "fuse_unk": True, "unk_token": name}
    return json.dumps({"model": model}, ensure_ascii=False, separators=(",", ":")).encode()


def _stated_merges(vocabulary: Vocabulary, pieces: dict[str, int]) -> list[tuple[str, str]]:
    # An added token may be spelled with spaces where the merges have marks.
    known = {*vocabulary.tokens, *(text.replace(" ", SPACE_MARK) for text in pieces if " " in text)}
    pairs = []
    for merge in vocabulary.merges or ():
        left, _, right = merge.partition(" ")
        if not left or not right or " " in right:
            raise damaged(f"the merge {merge[:80]!r} is not two tokens with a space between")
        if left in pieces and right in pieces and left + right in pieces:
            pairs.append((left, right))
        elif absent := {left, right, left + right} - known:
            raise damaged(f"the merge {merge[:80]!r} needs {min(absent)[:80]!r}, which is not a token")
    return pairs


def _merges_from_scores(vocabulary: Vocabulary, pieces: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored token, so each way to halve a token is a merge."""
    if not vocabulary.sentencepiece:
        return []
    scores = vocabulary.scores.tolist()
    if len(np.unique(vocabulary.scores[vocabulary.types == TokenType.NORMAL])) == 1:
        # Some converters lose the scores. Training leaves tokens in their order, but for runs of spaces, which go last.
        scores = [-token if text.strip(SPACE_MARK) else -np.inf for token, text in enumerate(vocabulary.tokens)]
    ranked = []
    for text, token in pieces.items():
        if len(text) > _LONGEST_PIECE:
            raise damaged(f"token {token} has {len(text):,} characters, and the limit is {_LONGEST_PIECE:,}")
        if " " not in text:
            # Among equal scores SentencePiece goes from the left, which grows the longest left half first.
            ranked += [
                (-scores[token], -cut, -len(text), text[:cut], text[cut:])
                for cut in range(1, len(text))
                if text[:cut] in pieces and text[cut:] in pieces
            ]
    return [merge[3:] for merge in sorted(ranked)]
