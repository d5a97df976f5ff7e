"""The int8 dot product (VNNI, maddubs, sdot, i8mm), where a quantized model spends its time."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import binding

from refllm.backends.cpu.simd.array import Array
from refllm.backends.cpu.simd.memory import load, pin
from refllm.backends.cpu.simd.tier import HAS_AVX2, HAS_AVX512, HAS_NEON, LANES, TIER
from refllm.backends.cpu.simd.vector import (
    LazyVec,
    Rows,
    Vec,
    broadcast,
    full,
    instruction,
    regroup,
    stack,
    where,
)

HAS_VNNI = "vnni" in TIER.name
HAS_SDOT = "dotprod" in TIER.features
HAS_SMMLA = "i8mm" in TIER.features
SIGN_BITS = 0x80808080  # flipping them adds 128 to four signed bytes; the compiler cancels two flips
_ZIPPED = np.arange(2 * LANES).reshape(2, -1).T.ravel()  # smmla takes two words of a row side by side


def dot(total: Vec, codes: Rows, x: Iterable[Rows], top: int) -> Vec:
    """total + the exact sum of code * x, for each token and lane: int32 [tokens, LANES].

    Lane r of `codes[j]` holds four codes of weight row r, from 0 to `top`. `x[j]` holds the four int8
    activations that go with them, one word per token. See `dot_zero` for codes above 127.
    """
    signed = top > 127 and not HAS_VNNI
    words = (code ^ SIGN_BITS if signed else code for code in codes)
    if HAS_SMMLA and len(total) % 2 == len(codes) % 2 == 0:
        return _smmla(total, stack(list(words)), [word[:] for word in x])
    steps = zip(words, x, strict=True)
    if HAS_VNNI or HAS_SDOT:
        add_products = _vnni if HAS_VNNI else partial(_on_arm, "sdot")
        for code, word in steps:
            total = add_products(total, *broadcast(code, word[:]))
        return total
    per_int16 = 32767 // (2 * min(top, 128) * 127)  # how many pair sums an int16 can hold
    runs = (itertools.islice(steps, per_int16) for _ in range(0, len(codes), per_int16))
    if per_int16 < 4:
        pairs = (
            reduce(operator.add, (_pair_products(code, words[token], signed) for code, words in some))
            for some in map(list, runs)
            for token in range(len(total))
        )
        return _add_widened(total, pairs)
    for some in runs:
        if TIER.registers == 16:
            total += _add_as_int16(full(len(total), 0, np.int32), some)
        else:
            total += _widen_pairs(reduce(operator.add, (_pair_products(a, b[:], signed) for a, b in some)))
    return total


def _add_as_int16(halves: Vec, steps: Iterable[tuple[Vec, Rows]]) -> Vec:
    """The sums are widened only at the end."""
    pairs: Iterator[Vec] = (_pair_products(code, x, signed=False) for code, words in steps for x in words)
    if len(halves) == 1:
        pairs = map(pin, pairs)  # or a mask goes to the stack, and Q4_K decodes a tenth more slowly
    return _widen_pairs(_add_in_turn(halves.view(np.int16), pairs))


def _add_widened(total: Vec, pairs: Iterable[Vec]) -> Vec:
    """Software pipelining: each product is widened while the next is made, which gains 4% on a Zen 3."""
    with_next = itertools.pairwise(itertools.chain(map(pin, pairs), [None]))
    return _add_in_turn(total, (pin(_widen_pairs(pair)) for pair, _ in with_next if pair is not None))


def _add_in_turn(total: Vec, terms: Iterable[Vec]) -> Vec:
    """A term for each token, round after round.

    Left to itself, the compiler puts the additions off, and has registers for only two tokens.
    """
    sums = list(total)
    for token, term in zip(itertools.cycle(range(len(sums))), terms):
        sums[token] = pin(sums[token] + term)
    return stack(sums)


def wants_halves(largest: int, n_codes: int) -> bool:
    """Whether `dot_halves` serves so many codes, which lie at most `largest` from their zero point."""
    return TIER.name == "avx2" and largest * 127 * n_codes // 2 <= 32767


def dot_halves(corrections: Vec, codes: Rows, x: Iterable[Rows]) -> Vec:
    """`dot`, where each 16-bit half of a lane adds up two bytes of every word, from its own correction.

    The halves may wrap around on the way, as they end in range. So Q6_K's are widened once, and not twice.
    """
    return _add_as_int16(corrections, zip(codes, x, strict=True))


def wants_magnitudes(top: int) -> bool:
    """Whether `dot_magnitudes` is the faster for such codes."""
    return top > 127 and HAS_AVX2 and not HAS_VNNI


def dot_magnitudes(total: Vec, codes: Rows, magnitudes: Iterable[Rows], flips: Iterable[Rows]) -> Vec:
    """total + the sum of ((code - 128) ^ flip) * magnitude, where the first factor is a signed byte.

    Without VNNI, x86 multiplies only unsigned by signed bytes. `dot` moves each code's sign to its
    activation, which takes the multiplier's ports. Flipping the codes' bits instead is 1.3 times as fast.
    """
    pairs = (
        _pair_products(magnitude[token], code ^ SIGN_BITS ^ flip[token], signed=False)
        for code, magnitude, flip in zip(codes, magnitudes, flips, strict=True)
        for token in range(len(total))
    )
    return _add_widened(total, pairs)


def words_for_dot(tokens: list[Array], start: int, count: int) -> Iterator[Rows]:
    """`count` words of each token's activations, loaded as `dot` asks for them."""

    def word_of(index: int, token: int) -> Vec:
        return tokens[token].scalar(index)

    for j in range(count):
        if HAS_NEON:  # its products take any word of a register, so one load serves four
            yield stack([load(token, start + j // 4 * 4, 4) for token in tokens]).take([j % 4] * LANES)
        else:
            yield LazyVec(partial(word_of, start + j), len(tokens))


def to_stored_order(codes: Vec) -> Vec:
    """For codes that many tokens will meet: the compiler cancels `stored_word` against `dot`'s shuffles."""
    if not HAS_SMMLA:
        return codes
    return stack([regroup(codes[j : j + 2], _ZIPPED) for j in range(0, len(codes), 2)])


def stored_word(stored: Any, index: int) -> Vec:
    """One row of the codes that `to_stored_order` was given."""
    if not HAS_SMMLA:
        return stored[index]
    first = index - index % 2
    return regroup(stored[first : first + 2], np.argsort(_ZIPPED))[index % 2]


def dot_class(top: int) -> int:
    """Formats with the same class get the same instructions from `dot`."""
    return 0 if HAS_VNNI else top


def dot_zero(zero: int, top: int) -> int:
    """What is left of a zero point after `dot`. Without VNNI, codes above 127 have 128 taken off."""
    return zero - 128 if top > 127 and not HAS_VNNI else zero


def _vnni(total: Vec, codes: Vec, x: Vec) -> Vec:
    if binding.llvm_version_info[0] >= 22:  # earlier versions take the bytes as words
        codes = codes.view(np.uint8)
        x = x.view(np.int8)
    return instruction(f"llvm.x86.avx512.vpdpbusd.{8 * TIER.register_bytes}", np.int32, total, codes, x)


def _on_arm(name: str, total: Vec, a: Vec, b: Vec) -> Vec:
    return instruction(
        f"llvm.aarch64.neon.{name}.v4i32.v16i8", np.int32, total, a.view(np.int8), b.view(np.int8)
    )


def _smmla(total: Vec, codes: Vec, x: list[Vec]) -> Vec:
    """One instruction multiplies 8 codes of two rows by 8 activations of two tokens: twice `sdot`'s work."""
    # Regroup two tokens' lanes as squares of 2 tokens by 2 rows, in two vectors.
    squares = np.arange(2 * LANES).reshape(2, -1, 2).transpose(1, 0, 2).ravel()
    sums = [regroup(total[t : t + 2], squares) for t in range(0, len(total), 2)]
    for j in range(0, len(codes), 2):
        weights = regroup(codes[j : j + 2], _ZIPPED)
        for pair in range(len(sums)):
            first, second = (
                regroup(stack([x[j][t], x[j + 1][t]]), _ZIPPED)[0] for t in (2 * pair, 2 * pair + 1)
            )
            words = regroup(stack([first, second]), squares)
            sums[pair] = _on_arm("smmla", sums[pair], words, weights)
    return stack([regroup(pair, np.argsort(squares)) for pair in sums])


def _pair_products(codes: Vec, x: Vec, signed: bool) -> Vec:
    """The products of bytes, with each two neighbours added: int16."""
    codes, x = broadcast(codes, x)
    if not (HAS_AVX2 or HAS_NEON):
        a = codes.view(np.int16)
        b = x.view(np.int16)
        return (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8)
    codes = codes.view(np.int8)
    x = x.view(np.int8)
    if HAS_NEON:
        products = codes.astype(np.int16) * x.astype(np.int16)
        low, high = ([i for i in range(4 * LANES) if i // 8 % 2 == half] for half in range(2))
        return instruction("llvm.aarch64.neon.addp.v8i16", np.int16, products.take(low), products.take(high))
    if signed:  # the instruction's first operand is unsigned, so move the signs to the second
        x = where(codes < 0, -x, x) if HAS_AVX512 else instruction("llvm.x86.avx2.psign.b", np.int8, x, codes)
        codes = where(codes < 0, -codes, codes)
    name = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    return instruction(name, np.int16, codes, x)


def _widen_pairs(pairs: Vec) -> Vec:
    """Add the two int16 halves of each lane."""
    if HAS_NEON:
        return instruction("llvm.aarch64.neon.saddlp.v4i32.v8i16", np.int32, pairs)
    if not HAS_AVX2:
        words = pairs.view(np.int32)
        return (words << 16 >> 16) + (words >> 16)
    name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
    return instruction(name, np.int32, *broadcast(pairs, 1))
