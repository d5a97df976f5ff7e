"""Random tensors in any format, for tests and benchmarks, without needing an encoder.

Any bytes make a valid block if its scales are finite. So draw random bytes, which cover every code, then
set the scales that give the wanted standard deviation. llama.cpp has no counterpart.
"""

import math

import numpy as np

from refllm.quant.codec import quantize
from refllm.quant.format import Format, PackedTensor
from refllm.quant.registry import get_format

_POOL = 2**20  # weights; a larger tensor is made of pieces drawn from this many
_PIECE = 64  # weights, at least
_SAMPLE = 2**14  # weights from which the deviation is measured


def random_tensor(
    format: str | int | Format,
    shape: tuple[int, ...],
    rng: "np.random.Generator",  # quoted, or every start would import it
    deviation: float = 0.02,
    name: str = "",
) -> PackedTensor:
    """Random weights with a mean near zero and a standard deviation near `deviation`."""
    format = get_format(format)
    shape = tuple(shape)
    size = math.prod(shape)
    piece = math.lcm(format.block_size, _PIECE)
    pool_size = min(max(size, _SAMPLE), _POOL)
    data = _random_blocks(format, math.ceil(pool_size / piece) * piece, rng, deviation).view(np.uint8)
    if size > _POOL:
        pieces = data.reshape(-1, format.nbytes((piece,)))
        data = pieces.take(rng.integers(len(pieces), size=math.ceil(size / piece)), axis=0).reshape(-1)
    return PackedTensor(format, shape, data[: format.nbytes(shape)], name)


def _random_blocks(format: Format, size: int, rng: "np.random.Generator", deviation: float) -> np.ndarray:
    if format.set_scale is None and _float_fields(format) not in (["d"], ["d", "m"], ["d", "dmin"]):
        return quantize(rng.standard_normal(size, np.float32) * deviation, format).blocks[0]
    blocks = rng.integers(256, size=format.nbytes((size,)), dtype=np.uint8).view(format.block)

    def sample(scale: float, offset: float) -> np.ndarray:
        some = blocks[: math.ceil(_SAMPLE / format.block_size)].copy()
        _set_scales(format, some, np.full(len(some), scale), np.full(len(some), offset))
        return format.decode(some)

    # Weights are linear in the scale and the offset, so two samples give the offset that centres them.
    offset = -sample(1, 0).mean() / sample(0, 1).mean() if len(_float_fields(format)) == 2 else 0.0
    unit = deviation / np.sqrt(np.square(sample(1, offset)).mean())
    # Random signs centre the formats whose codes have a non-zero mean.
    scales = unit * rng.uniform(0.6, 1.35, len(blocks)) * rng.choice([-1, 1], len(blocks))
    _set_scales(format, blocks, scales, scales * offset * rng.uniform(0.9, 1.1, len(blocks)))
    return blocks


def _set_scales(format: Format, blocks: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> None:
    if format.set_scale:
        format.set_scale(blocks, scales)
    else:
        for field, values in zip(_float_fields(format), (scales, offsets), strict=False):
            blocks[field].T[...] = values


def _float_fields(format: Format) -> list[str]:
    return [name for name in format.block.names or () if format.block[name].base.kind == "f"]
