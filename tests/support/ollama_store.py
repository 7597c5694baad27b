"""A store laid out as Ollama's."""

import hashlib
import json


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def add_model(store, name, file, *, host="registry.ollama.ai", config=None, **layers):
    """`name` is model:tag or namespace/model:tag. A layer is a path, a text, or data for JSON."""

    def stored(kind, value):
        text = value if isinstance(value, str) else None if hasattr(value, "read_bytes") else json.dumps(value)
        content = value.read_bytes() if text is None else text.encode()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / digest_of(content).replace(":", "-")).write_bytes(content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest_of(content), "size": len(content)}

    listed = [stored(kind, value) for kind, value in ({"model": file} | layers).items() if value is not None]
    manifest = store / "manifests" / host / ("library/" * ("/" not in name) + name.replace(":", "/"))
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": stored("config", config or {}), "layers": listed}))
    return manifest


def snapshot(folder):
    """Whatever would show that something under a folder was written, linked, added or deleted."""
    return {path: ((state := path.lstat()).st_ctime_ns, state.st_size) for path in folder.rglob("*")}
