"""Every block format. `i` is the index of each weight in its block."""

import numpy as np

from ferrule.formats import codebooks
from ferrule.formats.description import Block, Weight, block_format, i8, i16, u8, u16, u32
from ferrule.formats.terms import Bits, Indices, Lookup, Real, Signed, Term, Trit, where

f16, f32 = u16, u32  # read with `.real`

# One scale a block


@block_format(128, d=f16, codes=u8[16])
def q1_0(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes.bits(i, width=1) * 2 - 1, scale=block.d.real)


@block_format(64, d=f16, codes=u8[16])
def q2_0(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes.bits(i, width=2) - 1, scale=block.d.real)


@block_format(32, d=f16, codes=u8[16])
def q4_0(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes.bits(i, width=4, run=16) - 8, scale=block.d.real)


@block_format(32, d=f16, least=f16, codes=u8[16])
def q4_1(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes.bits(i, width=4, run=16), scale=block.d.real, offset=block.least.real * -1.0)


def _five_bits(block: Block, i: Indices) -> Bits:
    return block.low.bits(i, width=4, run=16) | block.high.bits(i, width=1) << 4


@block_format(32, d=f16, high=u8[4], low=u8[16])
def q5_0(block: Block, i: Indices) -> Weight:
    return Weight(code=_five_bits(block, i) - 16, scale=block.d.real)


@block_format(32, d=f16, least=f16, high=u8[4], low=u8[16])
def q5_1(block: Block, i: Indices) -> Weight:
    return Weight(code=_five_bits(block, i), scale=block.d.real, offset=block.least.real * -1.0)


def _whole_bytes(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes[i], scale=block.d.real)


q8_0 = block_format(32, d=f16, codes=i8[32])(_whole_bytes)
q8_1 = block_format(32, d=f16, total=f16, codes=i8[32])(_whole_bytes)
q8_k = block_format(256, d=f32, codes=i8[256], totals=i16[16])(_whole_bytes)

# K formats: sub-blocks with small integer scales of their own


@block_format(256, scales=u8[16], codes=u8[64], d=f16, dmin=f16)
def q2_k(block: Block, i: Indices) -> Weight:
    pair = block.scales[i // 16]
    return Weight(block.codes.bits(i, width=2, run=32), block.d.real, pair & 15, block.dmin.real, pair >> 4)


@block_format(256, high=u8[32], low=u8[64], scales_low=u8[8], scales_high=u8[4], d=f16)
def q3_k(block: Block, i: Indices) -> Weight:
    code = block.low.bits(i, width=2, run=32) | block.high.bits(i, width=1, run=32) << 2
    subscale = block.scales_low.bits(i // 16, width=4, run=8) | block.scales_high.bits(i // 16, width=2, run=4) << 4
    return Weight(code=code - 4, scale=block.d.real, subscale=subscale - 32)


def _with_six_bit_pairs(code: Bits, block: Block, i: Indices) -> Weight:
    """The first four sub-blocks have a byte for each of scale and offset; the last four fill the gaps."""
    first, j = i < 128, i // 32 % 4
    scale, offset, rest = block.scales[j], block.offsets[j], block.rest[j]
    subscale = where(first, scale & 63, rest & 15 | scale >> 6 << 4)
    suboffset = where(first, offset & 63, rest >> 4 | offset >> 6 << 4)
    return Weight(code, block.d.real, subscale, block.dmin.real, suboffset)


@block_format(256, d=f16, dmin=f16, scales=u8[4], offsets=u8[4], rest=u8[4], codes=u8[128])
def q4_k(block: Block, i: Indices) -> Weight:
    return _with_six_bit_pairs(block.codes.bits(i, width=4, run=32), block, i)


@block_format(256, d=f16, dmin=f16, scales=u8[4], offsets=u8[4], rest=u8[4], high=u8[32], low=u8[128])
def q5_k(block: Block, i: Indices) -> Weight:
    code = block.low.bits(i, width=4, run=32) | block.high.bits(i, width=1, run=32) << 4
    return _with_six_bit_pairs(code, block, i)


@block_format(256, low=u8[128], high=u8[64], scales=i8[16], d=f16)
def q6_k(block: Block, i: Indices) -> Weight:
    code = block.low.bits(i, width=4, run=64) | block.high.bits(i, width=2, run=32) << 4
    return Weight(code=code - 32, scale=block.d.real, subscale=block.scales[i // 16])


# Ternary


@block_format(256, codes=u8[52], d=f16)
def tq1_0(block: Block, i: Indices) -> Weight:
    # Three stretches, of 32, 16 and 4 bytes, each hold a digit of every byte before the next digit.
    stretch = np.digitize(i, [160, 240])
    digit, byte = np.divmod(i - np.array([0, 160, 240])[stretch], np.array([32, 16, 4])[stretch])
    return Weight(code=Trit(block.codes[byte + np.array([0, 32, 48])[stretch]], digit) - 1, scale=block.d.real)


@block_format(256, codes=u8[64], d=f16)
def tq2_0(block: Block, i: Indices) -> Weight:
    return Weight(code=block.codes.bits(i, width=2, run=32) - 1, scale=block.d.real)


# Four bits, unevenly spaced


@block_format(32, d=f16, codes=u8[16])
def iq4_nl(block: Block, i: Indices) -> Weight:
    return Weight(code=Lookup(codebooks.levels("IQ4_NL"), block.codes.bits(i, width=4, run=16)), scale=block.d.real)


@block_format(256, d=f16, scales_high=u8[2], scales_low=u8[4], codes=u8[128])
def iq4_xs(block: Block, i: Indices) -> Weight:
    code = Lookup(codebooks.levels("IQ4_NL"), block.codes.bits(i, width=4, run=16))
    subscale = block.scales_low.bits(i // 32, width=4) | block.scales_high.bits(i // 32, width=2) << 4
    return Weight(code, block.d.real, subscale - 32)


@block_format(32, exponent=u8, codes=u8[16])
def mxfp4(block: Block, i: Indices) -> Weight:
    code = Lookup(codebooks.levels("MXFP4"), block.codes.bits(i, width=4, run=16))
    return Weight(code, scale=Lookup(codebooks.power_of_two_scales(), block.exponent[0]))


@block_format(64, scales=u8[4], codes=u8[32])
def nvfp4(block: Block, i: Indices) -> Weight:
    code = Lookup(codebooks.levels("MXFP4"), block.codes.bits(i, width=4, run=8))
    return Weight(code, scale=Lookup(codebooks.fp8_scales(), block.scales[i // 16]))


# Grids: one index stands for four or eight weights, and sub-scales are odd


def _signed_grid(name: str, point: Bits, signs: Bits, scale: Term, subscale: Bits) -> Weight:
    return Weight(Signed(Lookup(codebooks.grid(name), point), signs), scale, subscale * 2 + 1)


@block_format(256, d=f16, words=u32[16])
def iq2_xxs(block: Block, i: Indices) -> Weight:
    points, extras, n = block.words[i // 32 * 2], block.words[i // 32 * 2 + 1], i // 8 % 4
    return _signed_grid("IQ2_XXS", points >> 8 * n & 255, extras >> 7 * n & 127, block.d.real / 8, extras >> 28)


@block_format(256, d=f16, codes=u16[32], scales=u8[8])
def iq2_xs(block: Block, i: Indices) -> Weight:
    code = block.codes[i // 8]
    return _signed_grid("IQ2_XS", code & 511, code >> 9, block.d.real / 8, block.scales.bits(i // 16, width=4))


@block_format(256, d=f16, low=u8[32], signs=u8[32], high=u8[8], scales=u8[8])
def iq2_s(block: Block, i: Indices) -> Weight:
    point = block.low[i // 8] | block.high.bits(i // 8, width=2) << 8
    return _signed_grid("IQ2_S", point, block.signs[i // 8], block.d.real / 8, block.scales.bits(i // 16, width=4))


@block_format(256, d=f16, points=u8[64], extras=u32[8])
def iq3_xxs(block: Block, i: Indices) -> Weight:
    extras = block.extras[i // 32]
    signs = extras >> 7 * (i // 8 % 4) & 127
    return _signed_grid("IQ3_XXS", block.points[i // 4], signs, block.d.real / 4, extras >> 28)


@block_format(256, d=f16, low=u8[64], high=u8[8], signs=u8[32], scales=u8[4])
def iq3_s(block: Block, i: Indices) -> Weight:
    point = block.low[i // 4] | block.high.bits(i // 4, width=1) << 8
    return _signed_grid("IQ3_S", point, block.signs[i // 8], block.d.real, block.scales.bits(i // 32, width=4))


def _shifted_grid(point: Bits, downward: Bits, scale: Term, subscale: Bits) -> Weight:
    """A ternary point moved up or down by an eighth."""
    return Weight(Lookup(codebooks.grid("IQ1_S") * 8 + 1, point) + downward * -2, scale / 8, subscale * 2 + 1)


@block_format(256, d=f16, low=u8[32], extras=u16[8])
def iq1_s(block: Block, i: Indices) -> Weight:
    extras = block.extras[i // 32]
    point = block.low[i // 8] | (extras >> 3 * (i // 8 % 4) & 7) << 8
    return _shifted_grid(point, extras >> 15, block.d.real, extras >> 12 & 7)


@block_format(256, low=u8[32], extras=u8[16], scales=u16[4])
def iq1_m(block: Block, i: Indices) -> Weight:
    extras, scales = block.extras.bits(i // 8, width=4), block.scales
    d = Real(scales[0] >> 12 | scales[1] >> 12 << 4 | scales[2] >> 12 << 8 | scales[3] >> 12 << 12)
    point = block.low[i // 8] | (extras & 7) << 8
    return _shifted_grid(point, extras >> 3, d, scales[i // 64] >> 3 * (i // 16 % 4) & 7)
