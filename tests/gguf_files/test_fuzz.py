"""Mutated files give a ferrule.Error or a valid result. FERRULE_TEST_MUTATIONS sets how many are tried."""

import os
import random
import tracemalloc
from collections import Counter

import numpy as np
from support.samples import foreign_file, sample_file

import ferrule.gguf
from ferrule import Error
from ferrule.gguf import summary

EDGES = [0, 1, 2, 4, 8, 9, 12, 31, 32, 43, 44, 255, 256, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1]


def mutated(original, rng):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randrange(1, 40)
        match rng.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2 | 3 | 4:
                width = rng.choice([1, 4, 8])
                data[at : at + width] = rng.choice(EDGES).to_bytes(8, "little")[:width]
            case 5:
                data[at : at + length] = data[other : other + length]
            case 6:
                data[at:at] = rng.randbytes(length)
            case 7:
                del data[at + 1 : rng.choice([at + length, len(data)])]
    return data


def use(path):
    with ferrule.gguf.open(path) as file:
        summary.file_type(file)
        summary.cache_bytes_per_token(file)
        for tensor in file.tensors.values():
            with np.errstate(invalid="ignore"):
                assert tensor.numpy().shape == tensor.shape
            assert tensor.raw().nbytes == tensor.nbytes
            tensor.release()


def test_mutated_files_are_refused_or_valid(tmp_path):
    vocabulary = {"llama.attention.head_count": [2, 4], "tokens": [f"t{index}" for index in range(400)]}
    with ferrule.gguf.open(sample_file(tmp_path / "plain.gguf", alignment=64)) as file:
        shards = ferrule.gguf.write_shards(tmp_path / "shard", file.typed_metadata, file.tensors, max_tensors=2)
    paths = [tmp_path / "plain.gguf", foreign_file(tmp_path / "vocabulary.gguf", vocabulary), *shards]
    originals, outcomes = [path.read_bytes() for path in paths], Counter()
    tracemalloc.start()
    try:
        for seed in range(int(os.environ.get("FERRULE_TEST_MUTATIONS", 1200))):
            path, original = paths[seed % 4], originals[seed % 4]
            path.write_bytes(mutated(original, random.Random(seed)))
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            try:
                use(shards[0] if path in shards else path)
                outcomes["valid"] += 1
            except Error:
                outcomes["refused"] += 1
            assert tracemalloc.get_traced_memory()[1] - before < 32 << 20, f"seed {seed}"
            path.write_bytes(original)
    finally:
        tracemalloc.stop()
    assert min(outcomes["valid"], outcomes["refused"]) > outcomes.total() // 10
