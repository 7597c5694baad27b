"""The latest responses, in a bounded amount of memory."""

import json
from collections import OrderedDict
from typing import NamedTuple

from ferrule.server.errors import Refusal
from ferrule.server.shapes import Object
from ferrule.server.transport import dumps


class _Stored(NamedTuple):
    response: bytes
    conversation: bytes  # all of it, so that a response outlives those before it


class ResponseStore:
    """Its methods never wait. They are coroutines because replicas share a store in another process."""

    def __init__(self, most_bytes: int) -> None:
        self._stored, self._room = OrderedDict[str, _Stored](), most_bytes

    async def add(self, response: Object, conversation: list[Object]) -> None:
        self._stored[response["id"]] = stored = _Stored(dumps(response), dumps(conversation))
        self._room -= sum(map(len, stored))
        while self._room < 0:
            await self.delete(next(iter(self._stored)))

    async def response(self, key: str) -> bytes:
        return self._find(key).response

    async def conversation(self, key: str) -> list[Object]:
        return json.loads(self._find(key).conversation)

    async def outputs(self, ids: list[str]) -> dict[str, Object]:
        """The items of those ids, each of which is its kind, its response's id and its number."""
        if len(set(ids)) < len(ids):
            raise Refusal(400, "`input` refers to an item twice.", param="input")
        keys = {f"resp_{each.partition('_')[2].partition('_')[0]}" for each in ids} & self._stored.keys()
        found = {item["id"]: item for key in keys for item in json.loads(self._find(key).response)["output"]}
        if missing := [each for each in ids if each not in found]:
            message = f"The item {missing[0]!r:.80} was not found. Only the latest are kept: send the item itself."
            raise Refusal(404, message, param="input")
        return {each: found[each] for each in ids}

    async def delete(self, key: str) -> None:
        self._room += sum(map(len, self._find(key)))
        del self._stored[key]

    def _find(self, key: str) -> _Stored:
        if key not in self._stored:
            message = f"The response {key!r:.80} was not found. Only the latest are kept: send the whole conversation."
            raise Refusal(404, message, code="previous_response_not_found", param="previous_response_id")
        self._stored.move_to_end(key)
        return self._stored[key]
