"""`ferrule devices`."""

import json

from ferrule.cli.arguments import Json
from ferrule.cli.display import print_table, printable, size_text


def devices(as_json: Json = False) -> None:
    """List the devices, their memory, and why any cannot be used."""
    from ferrule.runtime.devices import KINDS, devices_of

    automatic = {each.name for kind in KINDS for each in devices_of(kind, automatic=True)}
    listed = [each for kind in KINDS for each in devices_of(kind)]
    if as_json:
        facts = [
            {
                "name": each.name,
                "description": each.description,
                "memory_bytes": each.memory or None,
                "automatic": each.name in automatic and not each.unavailable,
                "unavailable": each.unavailable,
            }
            for each in listed
        ]
        print(json.dumps(facts, indent=2))
        return
    rows = [("Device", "Use", "Memory", "")]
    for each in listed:
        use = "unavailable" if each.unavailable else "auto" if each.name in automatic else "by name"
        rows.append((each.name, use, size_text(each.memory) if each.memory else "", each.description))
    print_table(rows)
    if reasons := [printable(f"{each.name}: {each.unavailable}") for each in listed if each.unavailable]:
        print("", *reasons, sep="\n")
