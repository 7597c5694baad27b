"""Files of requests and of results."""

import json


def chat(custom_id, text=None, **fields):
    body = {"messages": [{"role": "user", "content": text or f"Tell me of {custom_id}."}], "max_tokens": 6, "seed": 1}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body | fields}


def chats(count, **fields):
    return [chat(f"row {number}", **fields) for number in range(count)]


def write_rows(path, rows):
    path.write_bytes(b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows))
    return path


def read_rows(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def lasting(value):
    """Without what differs from one answer to the next."""
    if isinstance(value, dict):
        passing = "id", "created", "created_at", "cached_tokens", "store"
        return {name: lasting(each) for name, each in value.items() if name not in passing}
    return list(map(lasting, value)) if isinstance(value, list) else value


def outcomes(path):
    return lasting(read_rows(path))
