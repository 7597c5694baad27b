"""Mistral Small 3 and Ministral 3: Llama's shape, whose queries may grow with their position."""

from dataclasses import replace

from ferrule.models.language import llama

FAMILY = replace(llama.FAMILY, architecture="mistral3", model_types={"ministral3": {"rms_norm_eps": 1e-5}})
