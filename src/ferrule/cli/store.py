"""`ferrule pull`, `list` and `rm`."""

from typing import Annotated

import typer

from ferrule.cli.arguments import Json
from ferrule.cli.display import note, print_table, printable, size_text


def pull(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="owner/repo[:TYPE] on the Hugging Face hub.")],
) -> None:
    """Download models, or bring them up to date."""
    from ferrule.store import catalog

    for name in names:
        model = catalog.pull(name)
        if model.origin == "ollama":
            note(f"{model.name} is used where Ollama keeps it. `ollama pull {model.name}` brings it up to date.")
        print(printable(f"{model.name}: {size_text(model.size)}, {model.path}"))


def list_models(as_json: Json = False) -> None:
    """List the stored models, Ollama's too."""
    import json

    from ferrule.store import catalog

    models = catalog.models()
    if as_json:
        fields = ("name", "origin", "path", "size", "digest")
        rows = [
            {key: getattr(each, key) for key in fields} | {"modified": each.modified.isoformat()} for each in models
        ]
        print(json.dumps(rows, indent=2, default=str))
    elif models:
        cells = (
            (each.name, each.origin, size_text(each.size), f"{each.modified.astimezone():%Y-%m-%d %H:%M}")
            for each in models
        )
        print_table([("NAME", "ORIGIN", "SIZE", "MODIFIED"), *cells])
    else:
        note("No model is stored yet. Fetch one with `ferrule pull owner/repo`.")


def rm(names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `ferrule list` shows them.")]) -> None:
    """Remove stored models. Only files that Ferrule made are deleted."""
    from ferrule.store import catalog

    for name in names:
        if kept := catalog.delete(name):
            others = f" and {len(kept) - 1} more" * (len(kept) > 1)
            note(f"Left in place, as Ferrule has no record of making them: {kept[0]}{others}")
        print(printable(f"Removed {name}"))
