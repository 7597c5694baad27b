"""Reading a Hugging Face checkpoint's config.json."""

from collections.abc import Mapping
from typing import Any

from ferrule.base.errors import Error

Config = Mapping[str, Any]


def require(config: Config, key: str, *supported: object) -> None:
    """Refuse a setting that would change the results and that the GGUF file cannot express."""
    if config.get(key) not in (None, *supported):
        raise Error(f"The checkpoint sets {key} to {config[key]!r}, and Ferrule supports only {supported[0]!r} there.")


def setting(config: Config, key: str, kind: type[int | float], default: float | None = None) -> Any:
    """A positive number from config.json."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < 2**32:
        raise Error(f"config.json must give {key} as a positive {kind.__name__}, not {value!r}.")
    return kind(value)


def setting_list(config: Config, key: str, default: list[int] | None = None) -> list[int]:
    """A list of positive integers from config.json."""
    values = config.get(key) or default
    if not isinstance(values, list):
        raise Error(f"config.json must give {key} as a list of positive integers, not {values!r}.")
    return [setting({key: value}, key, int) for value in values]
