"""One direction of a codec, compiled, and the signals that are on their way through it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from ferrule.backends.protocol import Backend
from ferrule.layers.chain import Blocks, Chunks, Link, OnHost
from ferrule.runtime.codecs.chunks import ChunkDecoding, ChunkEncoding
from ferrule.runtime.codecs.passes import Passes, Signal, joined
from ferrule.runtime.codecs.stages import BlockStage, CausalStage, HostStage, Progress, Stage, WindowStage


class Stream:
    def __init__(self, slot: int, stages: int) -> None:
        self.progress = [Progress(slot) for _ in range(stages)]
        self.ended = False  # set before its last piece


class Pipeline:
    def __init__(self, links: Sequence[Link], backends: Sequence[Backend]) -> None:
        self._stages = [_stage(link, backends) for link in links]
        self._free_slots: list[int] = []
        self._new_slots = itertools.count()

    def open(self) -> Stream:
        """Its state goes to a later stream once it is dropped."""
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = next(self._new_slots)
        stream = Stream(slot, len(self._stages))
        weakref.finalize(stream, self._free_slots.append, slot)
        return stream

    def advance(self, streams: Sequence[Stream], signals: Sequence[Signal]) -> Sequence[Signal]:
        """What more each stream gives for its next piece of signal. One that has ended holds nothing back."""
        for index, stage in enumerate(self._stages):
            for stream, signal in zip(streams, signals, strict=True):
                progress = stream.progress[index]
                progress.waiting, progress.ended = joined([progress.waiting, signal]), stream.ended
            signals = stage.advance([stream.progress[index] for stream in streams])
        return signals


def _stage(link: Link, backends: Sequence[Backend]) -> Stage:
    match link:
        case OnHost():
            return HostStage(link)
        case Blocks(graph, rows):
            return BlockStage(Passes(graph, backends), rows)
        case Chunks(graph):
            return (ChunkDecoding if link.decodes else ChunkEncoding)(Passes(graph, backends), link)
    passes = Passes(link, backends)
    return CausalStage(passes) if passes.needs.causal else WindowStage(passes)
