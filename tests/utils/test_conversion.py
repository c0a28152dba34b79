import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reinforce_jax.utils.conversion import convert_value

INTEGER_RANGES = {"bool": (0, 1)}
INTEGER_RANGES |= {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)}
INTEGER_RANGES |= {f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}
FLOAT_FORMATS = {"float16": (11, 15), "bfloat16": (8, 127), "float32": (24, 127), "float64": (53, 1023)}
POWERS = (0, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64, 127, 128, 300)
VALUES = [sign * (2**power + offset) for power in POWERS for offset in (-1, 0, 1) for sign in (1, -1)]
VALUES += [0.5, -2.25, math.inf, -math.inf, math.nan]


def is_representable(value, dtype):
    if dtype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[dtype]
        return low <= value <= high and value % 1 == 0
    precision, max_exponent = FLOAT_FORMATS[dtype]
    return not math.isfinite(value) or abs(value) <= (2 - 2.0 ** (1 - precision)) * 2.0**max_exponent


def make_arrays(dtype):
    """Each value that `dtype` holds, as the last entry of a short and of a long array."""
    for value, size in itertools.product(VALUES, (1, 40)):
        if is_representable(value, dtype):
            array = np.zeros(size, jnp.dtype(dtype))
            array[-1] = float(value) if dtype in FLOAT_FORMATS else value
            yield array, array.tolist()[-1]


def assert_value_is_kept(result, expected):
    precision = FLOAT_FORMATS.get(result.dtype.name, [None])[0]
    actual = result.tolist()[-1]
    assert actual == (pytest.approx(float(expected), rel=2.0**-precision, nan_ok=True) if precision else expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", [*INTEGER_RANGES, *FLOAT_FORMATS])
def test_a_value_is_kept_or_rejected_for_every_pair_of_dtypes(source):
    for (array, value), target in itertools.product(make_arrays(source), [*INTEGER_RANGES, *FLOAT_FORMATS]):
        if is_representable(value, target):
            result = convert_value("x", array, jnp.dtype(target))
            assert result.dtype == jnp.dtype(target) and result.shape == array.shape
            assert_value_is_kept(result, value)
        else:
            with pytest.raises(ValueError, match=f"x holds .* {target} cannot represent"):
                convert_value("x", array, jnp.dtype(target))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", [*INTEGER_RANGES, *FLOAT_FORMATS])
def test_without_a_dtype_the_result_is_one_that_jax_does_not_narrow(source):
    for array, value in make_arrays(source):
        expected_dtype = source.replace("64", "32")
        if not is_representable(value, "float32"):
            with pytest.raises(ValueError, match="JAX_ENABLE_X64"):
                convert_value("x", array)
            continue
        result = convert_value("x", array)
        assert result.dtype.name == (expected_dtype if is_representable(value, expected_dtype) else "float32")
        assert_value_is_kept(result, value)


def test_python_values():
    assert convert_value("x", [1, 2**100]).tolist() == [1, 2**100]
    with jax.enable_x64():
        assert convert_value("x", 2**53 + 1).item() == 2**53 + 1
    for value in ("3", None, 1j, 10**400, np.datetime64("2024-01-01"), np.timedelta64(1, "s")):
        with pytest.raises(ValueError, match="^x "):
            convert_value("x", value, np.float32)
