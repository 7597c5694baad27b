"""The text that a model is calibrated on, in windows of tokens: a user's, or one that the model writes itself."""

import itertools
from collections.abc import Iterator

from ferrule.api.llm import LLM
from ferrule.api.prompts import Prompt

WINDOW = 512
TOGETHER = 16  # texts that are written at once, whose keys and values all take memory

_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}  # a template's own may fill a window
_TOPICS = """volcanoes, medieval trade, the immune system, mortgage rates, jazz, a football final, quantum tunnelling,
baking bread, contract law, the Mongol Empire, photosynthesis, a city council vote, prime numbers, a train journey,
sleep, battery chemistry, a film festival, Stoic philosophy, coral reefs, job interviews, the Roman calendar,
computer networks, wheat prices, a chess opening, gardening, probability, a ferry strike, bridge design, elections"""
_LANGUAGES = ["Python", "C", "JavaScript", "SQL", "Rust", "Java", "Bash", "Go", "HTML and CSS"]
_REQUESTS = [
    "Explain {topic} in detail.",
    "Write a {language} program that has to do with {topic}, and say how it works.",
    "Tell me a story with dialogue, in which {topic} comes up.",
    "Make up a hard arithmetic problem about {topic}, and solve it step by step.",
    "I have to decide something about {topic} by Friday. What would you ask me, and what would you advise?",
    "Give me a JSON document and a Markdown table with facts about {topic}.",
    "Write a news report about {topic}, with names, dates and quotations.",
]
_OPENINGS = [
    "{topic}\n\nFrom the encyclopedia\n\n",
    '"""Tools for {topic}."""\n\nimport',
    "Posted by",
    "Abstract. We study {topic}",
    "// {topic}\n#include <",
    "Chapter 7\n\n",
    "History\n\nIn 18",
    "Q: What do you make of {topic}?\nA:",
    "    def __init__(self,",
    "Biography\n\nBorn in",
    "Theorem 2. Let $",
    "LONDON, March 3 -",
    "export async function",
    "Review: {topic}\n\nI",
]
_FOREIGN = [
    "Die Geschichte der",
    "La ciudad de",
    "根据最新的研究，",
    "Il était une fois",
    "В последние годы",
    "今日は",
    "O governo",
    "في السنوات الأخيرة",
    "भारत में",
    "Secondo gli esperti,",
    "오늘은",
]


def spread_over(windows: list[list[int]], most: int) -> list[list[int]]:
    count = min(len(windows), most)
    return [windows[index * len(windows) // count] for index in range(count)]


def _prompts(chats: bool) -> Iterator[Prompt]:
    """Of each eight, three are requests in a chat, four open a document, and one opens one in another language."""
    topics, languages, requests, openings, foreign = map(
        itertools.cycle, (map(str.strip, _TOPICS.split(",")), _LANGUAGES, _REQUESTS, _OPENINGS, _FOREIGN)
    )
    for forms in itertools.cycle([*[openings, requests] * 3, openings, foreign]):
        text = next(forms).format(topic=next(topics), language=next(languages))
        yield [_SYSTEM, {"role": "user", "content": text}] if chats and forms is requests else text


def written_windows(llm: LLM, size: int, done: int) -> list[list[int]]:
    """The next few after number `done`. Each is one text, sampled freely, and carried on past its natural end."""
    prompts = itertools.islice(_prompts("chat" in llm.capabilities), done, done + TOGETHER)
    starts = [ids[:1] + ids[1:][-size // 2 :] for ids in map(llm.prompt_ids, prompts)]  # the first may be BOS
    most = size - min(map(len, starts))
    replies = llm.generate_many(
        starts, max_tokens=most, temperature=1, min_p=0.002, seed=done, ignore_eos=True, speculate=False
    )
    return [[*start, *reply.tokens][:size] for start, reply in zip(starts, replies, strict=True)]
