"""A stored model as a Modelfile, from which `ollama create` makes the same model."""

import re
from collections.abc import Iterator

from ferrule.store.catalog import Model, Preset


def parameters(preset: Preset) -> list[tuple[str, object]]:
    """Each item of a list is a parameter of its own."""
    listed = ((name, value if isinstance(value, list) else [value]) for name, value in preset.parameters.items())
    return [(name, each) for name, values in listed for each in values if each is not None]


def modelfile(model: Model) -> str:
    """Whatever is not spelled out, such as an adapter or a licence, comes along with FROM."""
    preset, listed = model.preset, parameters(model.preset)
    groups: list[list[tuple[str, object]]]
    groups = [[(word, text)] for word, text in (("TEMPLATE", preset.template), ("SYSTEM", preset.system)) if text]
    groups += [[("RENDERER", preset.renderer)]] if preset.renderer else []
    groups += [[(f"PARAMETER {name}", each) for name, each in listed if name == own] for own in preset.parameters]
    groups.append([(f"MESSAGE {each.get('role')}", each.get("content", "")) for each in preset.messages])
    return "\n".join([f"FROM {model.name}", *(line for group in groups for line in _lines(group)), ""])


def _lines(group: list[tuple[str, object]]) -> Iterator[str]:
    """The syntax has no escapes. A group replaces the source's as a whole, so it is written whole or not at all."""
    if any(re.search(r'"""\s*[\r\n]', str(value)) for _, value in group):
        yield f"# {group[0][0].split()[0]} comes with FROM, since one of its lines ends in three quotes."
        return
    for word, value in group:
        yield f'{word} """{value}"""' if isinstance(value, str) else f"{word} {str(value).lower()}"
