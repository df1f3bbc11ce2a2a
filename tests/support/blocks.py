"""Random weights in any stored type, and their values as read by other people's code."""

import gguf
import numpy as np

# Where each block keeps its half factor, and the one for its minima or offset.
FACTORS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
}


def _fp8():
    import ml_dtypes  # It is slow to import, and most runs have no FP8.

    return ml_dtypes.float8_e4m3fn


def dequantize(data, type_):
    """The `gguf` package knows neither Q2_0 nor FP8."""
    if type_.name == "F8_E4M3":
        return data.view(_fp8()).astype(np.float32)
    if type_.name == "Q2_0":
        blocks = data.reshape(-1, type_.block_bytes)
        codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6]) & 3).reshape(len(blocks), -1)
        values = blocks[:, :2].view(np.float16).astype(np.float32) * (codes - 1).astype(np.float32)
        return values.reshape(*data.shape[:-1], -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType(type_.id))


def random_weights(random, type_, shape, deviation):
    """Bytes [*shape[:-1], bytes in a row]. A quantised block is random bits under fitting factors."""
    if type_.block_weights == 1:
        values = random.normal(0, deviation, shape).astype(np.float32)
        if type_.name == "F8_E4M3":
            return values.astype(_fp8()).view(np.uint8)
        return gguf.quantize(values, gguf.GGMLQuantizationType(type_.id)).view(np.uint8)

    data = random.integers(0, 256, (*shape[:-1], type_.row_bytes(shape[-1])), np.uint8)
    blocks, places = data.reshape(-1, type_.block_bytes), FACTORS.get(type_.name, (0,))

    if type_.name == "MXFP4":  # Its levels have a deviation of about 3.
        blocks[:, 0] = 127 + round(np.log2(deviation / 3)) + random.integers(-1, 2, len(blocks))
        return data

    def with_factors(*factors):
        if type_.name == "IQ1_M":  # The top bits of its last four units hold the factor.
            bits = np.full((len(blocks), 1), factors[0], np.float16).view(np.uint16)
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
            return dequantize(blocks[:64], type_)
        for place, factor in zip(places, factors, strict=False):
            blocks[:, place : place + 2] = np.full((len(blocks), 1), factor, np.float16).view(np.uint8)
        return dequantize(blocks[:64], type_)

    # The second factor centres the weights, as a quantiser's would.
    centring = -with_factors(1, 0).mean() / with_factors(0, 1).mean() if len(places) > 1 else 0
    factors = random.choice([-1, 1], (len(blocks), 1)) * random.uniform(0.7, 1.3, (len(blocks), 1))
    factors *= deviation / with_factors(1, centring).std()
    with_factors(factors, factors * centring)
    return data
