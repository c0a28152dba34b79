"""Source templates of the elementwise primitives, with XLA's results wherever C leaves them undefined."""

from collections.abc import Callable

import numpy as np

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS = COMPARISONS | {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_UNARY_FUNCTIONS = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "erf", "erfc", "exp", "exp2",
    "expm1", "floor", "lgamma", "log", "log1p", "rint", "round", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_TEMPLATES = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"libdevice.{name}({{0}})" for name in _UNARY_FUNCTIONS},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("atan2", "nextafter", "pow")},
    "abs": "tl.abs({0})",
    "div": "{0} / {1}",
    "erf_inv": "libdevice.erfinv({0})",
    "is_finite": f"tl.abs({{0}}) <= {float(np.finfo(np.float32).max)}",
    "logistic": "1.0 / (1.0 + tl.exp(-{0}))",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "neg": "{0} * -1.0",  # Triton computes −x as 0 − x, which loses the sign of 0
    "not": "~{0}",
    "one_minus_square": "tl.fma(-{0}, {0}, 1.0)",
    "rem": "libdevice.fmod({0}, {1})",
    "select": "tl.where({0}, {1}, {2})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    "square": "{0} * {0}",
}
FOLDS: dict[str, Callable] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "neg": np.negative,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip


def _make_integer_templates(dtype: np.dtype) -> dict[str, str]:
    """x / 0 is −1, x % 0 is x, the lowest value / −1 wraps around, and a shift past the width empties the word."""
    bits, target = 8 * dtype.itemsize, f"tl.{dtype.name}"
    unsigned, distance = (f"{operand}.to(tl.uint{bits})" for operand in ("{0}", "{1}"))
    limited = f"tl.where({distance} < {bits}, {distance}, {bits - 1})"
    overflows = f" | (({{0}} == {-(2 ** (bits - 1))}) & ({{1}} == -1))" if dtype.kind == "i" else ""
    divisor = f"tl.where(({{1}} == 0){overflows}, 1, {{1}})"
    return {
        "div": f"tl.where({{1}} == 0, ~({{0}} & 0), {{0}} // {divisor})",
        "rem": f"tl.where({{1}} == 0, {{0}}, {{0}} % {divisor})",
        "max": "tl.maximum({0}, {1})",
        "min": "tl.minimum({0}, {1})",
        "neg": "-{0}",
        "sign": f"({{0}} > 0).to({target}) - ({{0}} < 0).to({target})",
        "population_count": f"libdevice.popc({unsigned}.to(tl.int32)).to({target})",
        "shift_left": f"tl.where({distance} < {bits}, {unsigned} << {limited}, 0).to({target})",
        "shift_right_logical": f"tl.where({distance} < {bits}, {unsigned} >> {limited}, 0).to({target})",
        "shift_right_arithmetic": f"({{0}}.to(tl.int{bits}) >> {limited}.to(tl.int{bits})).to({target})",
    }


_BY_DTYPE = {dtype: _make_integer_templates(dtype) for dtype in map(np.dtype, ("i1", "i2", "i4", "u1", "u2", "u4"))}
_BY_DTYPE[np.dtype(bool)] = {"max": "{0} | {1}", "min": "{0} & {1}"}
PRIMITIVES = _TEMPLATES.keys() | _BY_DTYPE[np.dtype("i4")].keys()


def get_template(name: str, dtype: np.dtype) -> str:
    return _BY_DTYPE.get(dtype, {}).get(name) or _TEMPLATES[name]
