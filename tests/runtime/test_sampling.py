import numpy as np
import pytest
import torch
import transformers

from ferrule.backends.protocol import CANDIDATE
from ferrule.runtime.options import Options
from ferrule.runtime.sampling import Sampler

LOGITS = (np.random.default_rng(0).standard_normal(700) * 2.5).astype(np.float32)
HISTORY = [*np.argsort(-LOGITS)[:3].tolist(), 5, 5]
PROCESSORS = {
    "repeat_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 1.0, "top_p": 0.995},
        {"temperature": 0.9, "min_p": 0.05},
        {"repeat_penalty": 1.4, "temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(options):
    scores = torch.tensor(LOGITS[None])
    for name, value in options.items():
        scores = PROCESSORS[name](value)(torch.tensor([HISTORY]), scores)
    expected, sampler, draws = scores.softmax(-1)[0].numpy(), Sampler(Options(**options)), 4000
    sampler._random.random = iter((np.arange(draws) + 0.5) / draws).__next__  # evenly spaced, so counts are exact
    counts = np.bincount([sampler.sample(LOGITS.copy(), HISTORY) for _ in range(draws)], minlength=len(LOGITS))
    assert np.abs(counts - expected * draws).max() <= 1.01 and not counts[expected == 0].any()


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_a_banned_token_is_never_drawn(uniform):
    sampler = Sampler(Options(temperature=1, logit_bias=dict.fromkeys([*range(300), *range(400, 700)], -np.inf)))
    sampler._random.random = lambda: uniform
    assert 300 <= sampler.sample(LOGITS.copy(), []) < 400


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"temperature": 5, "top_p": 0}, {"temperature": 5, "top_k": 1}]
)
def test_the_narrowest_settings_are_greedy(options):
    assert Sampler(Options(**options)).sample(LOGITS.copy(), []) == LOGITS.argmax()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 1}, [1, 0, 1, 0, 1]),
        ({"logit_bias": {2: 9}}, [2] * 5),
    ],
)
def test_penalties_and_bias(options, expected):
    sampler, history = Sampler(Options(**options)), [0]
    for _ in expected:
        history.append(sampler.sample(np.float32([5, 4, 0]), history))
    assert history[1:] == expected


def test_a_seed_repeats_and_no_seed_does_not():
    def draws(seed):
        sampler = Sampler(Options(temperature=2, seed=seed))
        return [sampler.sample(LOGITS.copy(), []) for _ in range(30)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_k": 7, "top_p": 0.9, "min_p": 0.01},
        {"repeat_penalty": 3, "repeat_last_n": 5, "logit_bias": {0: -100}},
        {"temperature": 1, "top_k": 3, "presence_penalty": 2, "frequency_penalty": 0.5},
    ],
)
def test_a_shortlist_gives_the_tokens_of_the_whole_row(options):
    whole, short = (Sampler(Options(seed=1, **options), suppressed=[1]) for _ in range(2))
    rng, history = np.random.default_rng(0), [2]
    for _ in range(30):
        count = short.shortlist(history, 2)
        for _ in range(3):  # as after a draft of two
            row = (rng.standard_normal(300) - np.arange(300) / 4).astype(np.float32)
            listed = np.array([(each, row[each]) for each in rng.permutation(np.argsort(-row)[:count])], CANDIDATE)
            history.append(token := whole.sample(row, before := list(history)))
            assert count < 150 and short.sample(listed, before) == token


@pytest.mark.parametrize(
    "options", [{"temperature": 1}, {"logit_bias": {3: 1}}, {"repeat_penalty": 0.9}, {"presence_penalty": -1}]
)
def test_no_shortlist_where_any_token_could_be_chosen(options):
    assert Sampler(Options(**options)).shortlist([1], 0) is None
