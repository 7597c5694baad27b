"""Log-probabilities of tokens, from a row of logits."""

import numpy as np

from ferrule.runtime.replies import Logprob
from ferrule.runtime.sampling import largest
from ferrule.runtime.task import Logits, check_finite
from ferrule.text.tokenizer import Tokenizer


def logprob(logits: Logits, token: int, alternatives: int, tokenizer: Tokenizer) -> Logprob:
    check_finite(logits)
    greatest = logits.max()
    total = float(greatest) + float(np.log(np.exp(logits - greatest).sum(dtype=np.float64)))

    def of(token: int, others: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, tokenizer.piece(token), min(float(logits[token]) - total, 0), others)

    likeliest = largest(logits, min(alternatives, len(logits))).tolist() if alternatives else []
    return of(token, tuple(map(of, likeliest)))
