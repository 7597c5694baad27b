"""EmbeddingGemma: Gemma 3 that looks both ways."""

from dataclasses import replace
from functools import partial

from ferrule.models.language import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    architecture="gemma-embedding",
    forward=partial(gemma3.forward, causal=False),
    claims=lambda config: not gemma3.FAMILY.claims(config),
)
