"""A WordPiece vocabulary as an encoder of the `tokenizers` library, which knows plain text only.

GGUF marks the pieces that begin a word with U+2581. The library marks the others, with "##".
"""

from typing import Any

from ferrule.text.vocabulary import SPACE_MARK, TokenType, Vocabulary, damaged

CONTINUATION = "##"
_LONGEST_WORD = 100  # BERT takes a longer one for unknown


def load_encoder(vocabulary: Vocabulary) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    if vocabulary.unknown is None:
        raise damaged("a WordPiece vocabulary needs an unknown token")
    unknown = vocabulary.tokens[vocabulary.unknown]
    added = {
        text.removeprefix(SPACE_MARK): token for text, token in vocabulary.texts_of(TokenType.USER_DEFINED).items()
    }
    pieces = {
        text[1:] if _begins_word(text) else CONTINUATION + text: token
        for text, token in vocabulary.texts_of(TokenType.NORMAL).items()
    }
    pieces |= added | {unknown: vocabulary.unknown}
    encoder = Tokenizer(models.WordPiece(pieces, unk_token=unknown, max_input_chars_per_word=_LONGEST_WORD))
    encoder.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.lowercases, strip_accents=vocabulary.strips_accents
    )
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    encoder.add_tokens(list(added))  # here, so that they match the text after it has lost its case and accents
    return encoder


def spelling(text: str, *, control: bool) -> str:
    """A token as it is written out. Encoding lost the spaces, so one goes before each word but a closing mark."""
    if control:
        return " " + text
    if not _begins_word(text):
        return text
    return text[1:] if text[1] in ".,!?" else " " + text[1:]


def _begins_word(text: str) -> bool:
    return len(text) > 1 and text[0] == SPACE_MARK
