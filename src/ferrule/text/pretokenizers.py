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
    adds_separator: bool = False  # likewise
    byte_patterns: tuple[str, ...] = ()  # further cuts, made once each byte is spelled as a letter


DIGIT = r"\p{N}"
NUMBER = r"\p{N}+"
PUNCTUATION = r"[\p{P}$+<=>^`|~]+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_DIGITS_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_LAST_SPACES = r"\s+$"
# As the models spell them, these take quadratic time on a long run. The replacements make the same cuts.
_LINEAR = {
    _DIGITS_FROM_THE_RIGHT: r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}",
    _LAST_SPACES: r"(?<!\s)\s++$",
}


def in_linear_time(pattern: str) -> str:
    for slow, fast in _LINEAR.items():
        pattern = pattern.replace(slow, fast)
    return pattern


def _words(
    number: str, letter: str = r"\p{L}", symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*", spaces: str = _SPACES
) -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?{symbols}|{spaces}",)


def _cased_word(ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _words_by_case(number: str, ending: str = "") -> tuple[str]:
    return (rf"{_cased_word(ending)}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_KIMI_WORD = _cased_word(f"{_CONTRACTION}?", *(letter[:-1] + r"&&[^\p{Han}]]" for letter in (_UPPER, _LOWER)))
_KIMI = rf"[\p{{Han}}]+|{_KIMI_WORD}|{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_BAILING = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
_JAIS_SPACES = "|".join(
    (r"\s*[\r\n]+", *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s{1}")
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, DIGIT)
_DEEPSEEK_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    _LAST_SPACES,
    _DEEPSEEK_SCRIPTS,
    NUMBER,
)

# The converter writes the first name of the first row that fits.
_ROWS = {
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat trillion granite-docling a.x-4.0 mellum modern-bert "
    "jina-es jina-de jina-v2-es jina-v2-de": PreTokenizer((GPT2_WORDS,)),
    "roberta-bpe jina-v1-en jina-v2-code": PreTokenizer((GPT2_WORDS,), adds_separator=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((DIGIT, GPT2_WORDS)),
    "falcon": PreTokenizer((PUNCTUATION, GPT2_WORDS), byte_patterns=(NUMBER, "[0-9][0-9][0-9]")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano": PreTokenizer(
        _words(_THREE_DIGITS), ignore_merges=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_words(_THREE_DIGITS)),
    "glm4 glm5": PreTokenizer(_words(_THREE_DIGITS), ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, *_words(NUMBER)), ignore_merges=True),
    "jais-2": PreTokenizer(_words(_THREE_DIGITS, spaces=_JAIS_SPACES)),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez grok-2 solar-open kormo f2llmv2 domyn-edge": PreTokenizer(
        _words(DIGIT)
    ),
    "qwen35": PreTokenizer(_words(DIGIT, letter=r"[\p{L}\p{M}]", symbols=r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": PreTokenizer(_words(r"\p{N}{1}", symbols=r"[^\s\p{L}\p{N}\r\n]+")),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_BAILING,)),
    "tekken pixtral": PreTokenizer(_words_by_case(DIGIT), ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer(_words_by_case(_DIGITS_FROM_THE_RIGHT), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": PreTokenizer(_words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
}

PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}
