"""A draft model changes which rows are computed early, and nothing else."""

import pytest
from support.families import generative
from support.models import SMOL, random_ids, watch_steps

import ferrule
from ferrule.graph.ops import Axis
from ferrule.runtime import draft_model
from ferrule.runtime.draft_model import DraftModel
from ferrule.runtime.task_queue import TaskQueue

SAMPLINGS = [{}, {"temperature": 0.6, "seed": 5}]


@pytest.fixture
def always_guessing(monkeypatch):
    """So that the clock has no say."""
    monkeypatch.setattr(draft_model, "_MOST_LOSS", 0)
    monkeypatch.setattr(draft_model, "perf_counter", lambda: 0)


@pytest.mark.parametrize("options", SAMPLINGS, ids=str)
def test_the_reply_is_the_same_in_fewer_steps(options, always_guessing, monkeypatch):
    llm, options = ferrule.LLM(SMOL, draft=f"{SMOL}:Q4_0"), options | {"max_tokens": 60, "ignore_eos": True}
    prompts = ["def quicksort(items):", "The capital of France is"]
    expected = [reply.tokens for reply in llm.generate_many(prompts, speculate=False, **options)]
    steps = watch_steps(llm, monkeypatch)
    assert [reply.tokens for reply in llm.generate_many(prompts, **options)] == expected
    assert len(steps) < 45


def test_a_hybrid_drafts_for_a_hybrid(tmp_path_factory, always_guessing, monkeypatch):
    folder, _ = generative("qwen35", tmp_path_factory.getbasetemp())
    monkeypatch.setattr(draft_model, "_LEAST_CONFIDENCE", 0)
    llm, prompt = ferrule.LLM(f"{folder}:F32", draft=f"{folder}:Q4_0"), random_ids(90)
    expected, steps = llm.generate(prompt, 80, ignore_eos=True, speculate=False), watch_steps(llm, monkeypatch)
    assert llm.generate(prompt, 80, ignore_eos=True).tokens == expected.tokens
    assert 12 < len(steps) < 75  # some guesses were right, and some were not


def test_a_guess_that_fails_does_not_fail_later_requests(small_model, always_guessing, monkeypatch):
    llm = ferrule.LLM(small_model, draft=small_model)
    program = llm._engine._scheduler._draft_model._scheduler._program

    def run(batch, inputs, run=program.run):
        if batch.length(Axis.ROWS) > 100:
            raise MemoryError
        return run(batch, inputs)

    monkeypatch.setattr(program, "run", run)
    with pytest.raises(MemoryError):
        llm.generate(random_ids(300), 8, ignore_eos=True)
    assert len(llm.generate([1, 2, 3], 8, ignore_eos=True).tokens) == 8


def test_another_vocabulary_is_refused(small_model):
    with pytest.raises(ferrule.Error, match="vocabularies differ"):
        ferrule.LLM(SMOL, draft=small_model)


class Zeros(TaskQueue):
    """Always guesses three zeros, and has a clock of its own. A plain step of the large model takes 1."""

    now = known = 0

    def step(self):
        if (task := self._waiting[0]).cancelled:
            self._waiting.popleft()
            return
        task.cached = known = self.known
        self.known = min(len(task.tokens), known + draft_model.READING_ROWS)
        self.now += 0.3 + (self.known - known) / 100
        if self.known == len(task.tokens):
            self._waiting.popleft().tokens += [0] * 3


@pytest.mark.parametrize(
    ("prompt", "reply", "forgets", "least", "most"),
    [(1, 0, False, 2, 2.3), (4000, 0, False, 1.9, 2.3), (1, 1, False, 0.97, 1), (4000, 0, True, 0.97, 1)],
)
def test_guessing_and_reading_go_on_only_while_they_pay(prompt, reply, forgets, least, most, monkeypatch):
    small, tokens = Zeros(None, 1, 0), [1] * prompt
    model = DraftModel(small, 2, 1 << 20)
    monkeypatch.setattr(draft_model, "perf_counter", lambda: small.now)
    for _ in range(20_000 if forgets else 1000):
        small.known *= not forgets
        guess = model.guess(tokens, 3)
        tokens += [reply] * (1 + len(guess) * (reply == 0))
        small.now += (seconds := 1.5 if guess else 1)
        model.settle(seconds, 1, 1 + len(guess))
    assert least <= (len(tokens) - prompt) / small.now <= most
