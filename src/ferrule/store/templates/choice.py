"""Which template a stored model chats with."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

from ferrule.base.errors import Error
from ferrule.gguf import summary
from ferrule.store.templates.go_syntax import unsupported
from ferrule.store.templates.go_to_jinja import quoted, to_jinja
from ferrule.text.chat import TEMPLATE_KEY, has_chat_template


def with_template(metadata: Mapping[str, Any], template: str, renderer: str) -> dict[str, Any]:
    """A file's metadata, with the template that its model's Modelfile calls for.

    A renderer is Ollama's copy of the model's own template, so the file's is used where it has one. A model whose
    prompt cannot be written still loads, to continue text, and refuses each chat with the cause.
    """
    if renderer and has_chat_template(metadata):
        return dict(metadata)
    try:
        source = _for_renderer(renderer, metadata) if renderer else to_jinja(template)
    except Error as error:
        remedy = "Use the model's GGUF file from the hub, or write the prompt yourself and run it raw."
        source = f"{{{{ raise_exception({quoted(f'{error} {remedy}')}) }}}}"
    others = {key: value for key, value in metadata.items() if not key.startswith(TEMPLATE_KEY) or "rerank" in key}
    return others | {TEMPLATE_KEY: source}


def _for_renderer(name: str, metadata: Mapping[str, Any]) -> str:
    # Only the two small sizes have an embedding for each layer.
    sizes = {"gemma4-small": False, "gemma4-large": True}
    sizes["gemma4"] = not summary.count(dict(metadata), "embedding_length_per_layer_input")
    if name not in sizes:
        raise unsupported(f"its built-in renderer {name!r:.40}")
    return f"{{% set large = {sizes[name]} %}}" + resources.files(__package__).joinpath("gemma4.jinja").read_text(
        "utf-8"
    )
