"""The Triton functions that generated kernels call."""

import triton
import triton.language as tl

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ROTATIONS = tl.constexpr(0x18101D11_061A0F0D)  # a byte each: 13, 15, 26, 6 and 17, 29, 16, 24


@triton.jit
def threefry(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of `(0, counter)`."""
    k0, k1 = (key >> 32).to(tl.uint32), key.to(tl.uint32)
    k2, x0, x1 = k0 ^ k1 ^ 0x1BD11BDA, k0, k1 + counter
    for group in tl.static_range(5):
        for index in tl.static_range(4):
            x0 += x1
            distance = tl.full([], (_ROTATIONS >> (32 * (group % 2) + 8 * index)) & 31, tl.uint32)
            x1 = ((x1 << distance) | (x1 >> (32 - distance))) ^ x0
        k0, k1, k2 = k1, k2, k0
        x0, x1 = x0 + k0, x1 + k1 + (group + 1)
    return (x0.to(tl.uint64) << 32) | x1.to(tl.uint64)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Add half of TF32's last place, so that truncation rounds. An integer increment would overflow a NaN."""
    x += (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True) * 0.00048828125
    return (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True) if _IS_INTERPRETED else x


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:
        return 2 * tl.sigmoid(2 * x) - 1
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def permute_columns(x: tl.tensor) -> tl.tensor:
    """In this order, one product's result already lies in the threads that the next product reads it from."""
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1] // 8, 4, 2]), [0, 1, 3, 2]), x.shape)


@triton.jit
def permute_rows(x: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(x, [x.shape[0] // 8, 4, 2, x.shape[1]]), [0, 2, 1, 3]), x.shape)
