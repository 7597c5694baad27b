"""How each byte-level vocabulary cuts text into words, by the name in `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Each pattern in turn cuts the words that those before it left. No merge crosses a cut.

    Patterns are spelled as in the models' tokenizer.json, which is how the converter recognises them.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is itself a token is taken whole
    adds_bos: bool = False  # for files that do not say


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(number: str, letter: str = r"\p{L}", symbol: str = r"[^\s\p{L}\p{N}]") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbol}+[\r\n]*|{_SPACES}",)


def _words_by_case(number: str, ending: str = "") -> tuple[str]:
    word = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)

# The converter writes the first name of a row.
_ROWS = {
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat trillion granite-docling": PreTokenizer((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2_WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer(
        _words(_THREE_DIGITS), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_words(_THREE_DIGITS)),
    "glm4 glm5": PreTokenizer(_words(_THREE_DIGITS), ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez grok-2 solar-open": PreTokenizer(_words(DIGIT)),
    "qwen35": PreTokenizer(_words(DIGIT, letter=r"[\p{L}\p{M}]", symbol=r"[^\s\p{L}\p{M}\p{N}]")),
    "tekken pixtral": PreTokenizer(_words_by_case(DIGIT), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2": PreTokenizer(_words_by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?")),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}

PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
