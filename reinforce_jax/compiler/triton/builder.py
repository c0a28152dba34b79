"""The body of a kernel, line by line. Only numbers and generated names enter it, never a user's text."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from reinforce_jax.compiler.triton import elementwise

FLOAT, INT, UINT, BOOL = map(np.dtype, ("float32", "int32", "uint32", "bool"))
KEY = np.dtype("uint64")  # both words of a Threefry key, which then moves like any other element
_MAX_LINES = 20_000
_VARIABLE = re.compile(r"\bv\d+\b")


class UnsupportedProgramError(Exception):
    """A kernel cannot express this program. The message names the primitive, the dtype or the size."""


@dataclasses.dataclass(frozen=True, slots=True)
class Tensor:
    """A variable of the source: `[BLOCK]`, or as a tile `[BLOCK, width]`, where either axis may be 1."""

    name: str
    dtype: np.dtype = dataclasses.field(compare=False)
    depth: int = dataclasses.field(default=0, compare=False)  # of the innermost loop in which it changes
    constant: Any = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, slots=True)
class Column:
    """One of the `count` valid columns of a tile. It becomes a `Tensor` only if it is used apart from the others."""

    tile: Tensor
    index: int
    count: int


def get_element_dtype(dtype: Any) -> np.dtype:
    if str(dtype) == "key<fry>" and jax.config.values["jax_threefry_partitionable"]:
        return KEY
    if not re.fullmatch(r"float32|bool|u?int(8|16|32)", str(dtype)):
        raise UnsupportedProgramError(f"the dtype {dtype} is not supported")
    return np.dtype(dtype)


def get_tile_width(count: int) -> int:
    """A power of two, and at least the smallest dimension of `tl.dot`."""
    return max(16, 1 << (count - 1).bit_length())


class Builder:
    """Emits each distinct expression once, outside every loop in which it does not change."""

    def __init__(self, uses_tf32: bool, reloads_vectors: bool) -> None:
        self.uses_tf32, self.reloads_vectors = uses_tf32, reloads_vectors
        self.active = Tensor("is_valid", BOOL)  # the lanes for which the current branch or iteration runs
        self.pointers: dict[Any, str] = {}  # the arguments p0, p1, …, by `Uniform`
        self.integers: list[int] = []  # the arguments n0, n1, …
        self.epilogue: list[str] = []
        self.resident_bytes = 0  # of the weight matrices that are loaded outside the loops
        self._lines: list[list[str]] = [[]]  # of each open loop
        self._tensors: list[dict[str, Tensor]] = [{}]  # likewise, by expression
        self._variable_count = 0

    def emit(self, template: str, dtype: np.dtype, *operands: Tensor | Column, hoist: bool = True) -> Tensor:
        """The value of an expression without side effects, whose `{0}`, `{1}`, … are the `operands`."""
        tensors, innermost = [self.read(operand) for operand in operands], len(self._lines) - 1
        depth = min(max((tensor.depth for tensor in tensors), default=0), innermost) if hoist else innermost
        expression, known = template.format(*(tensor.name for tensor in tensors)), self._tensors[depth]
        if expression not in known:
            known[expression] = Tensor(self._make_name("v"), dtype, depth)
            self._lines[depth].append(f"{known[expression].name} = {expression}")
        return known[expression]

    def emit_statement(self, template: str, *operands: Tensor | Column) -> None:
        names = [self.read(operand).name for operand in operands]
        self._lines[-1].append(template.format(*names))

    def emit_constant(self, value: Any, dtype: np.dtype) -> Tensor:
        value = dtype.type(value)
        if dtype == FLOAT:  # as bits, since infinities, NaN and −0 have no literal
            expression = f"tl.full([BLOCK], {value.view(UINT)}, tl.uint32).to(tl.float32, bitcast=True)"
        else:
            expression = f"tl.full([BLOCK], {int(value)}, tl.{'int1' if dtype == BOOL else dtype})"
        return dataclasses.replace(self.emit(expression, dtype), constant=value)

    def emit_columns(self, count: int) -> Tensor:
        return self.emit(f"tl.arange(0, {get_tile_width(count)})[None, :]", INT)

    def expand_tile(self, tile: Tensor, count: int) -> Tensor:
        return self.emit(f"tl.broadcast_to({{0}}, [BLOCK, {get_tile_width(count)}])", tile.dtype, tile)

    def apply(self, name: str, *operands: Any) -> Any:
        """An elementwise primitive on one element, or one tile, of each operand. A later operand may be a number."""
        first = self.read(operands[0])
        if name == "select" and (first.constant is not None or operands[1] == operands[2]):
            return operands[1 if first.constant else 2]
        tensors = [self.emit_constant(x, first.dtype) if isinstance(x, int) else self.read(x) for x in operands]
        dtype = BOOL if name in elementwise.COMPARISONS or name == "is_finite" else tensors[-1].dtype
        if name in elementwise.FOLDS and all(tensor.constant is not None for tensor in tensors):
            with np.errstate(all="ignore"):
                return self.emit_constant(elementwise.FOLDS[name](*(tensor.constant for tensor in tensors)), dtype)
        return self.emit(elementwise.get_template(name, first.dtype), dtype, *tensors)

    def convert(self, dtype: np.dtype, operand: Tensor | Column) -> Tensor:
        if (tensor := self.read(operand)).dtype == dtype:
            return tensor
        if tensor.dtype == FLOAT and dtype.kind in "iu":  # saturate, and send NaN to 0
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            converted = f"tl.where({{0}} != {{0}}, 0.0, tl.maximum({{0}}, {low:.1f})).to(tl.{dtype})"
            return self.emit(f"tl.where({{0}} >= {high + 1:.1f}, {high}, {converted})", dtype, tensor)
        if tensor.constant is not None:
            return self.emit_constant(tensor.constant.astype(dtype), dtype)
        return self.emit("{0} != 0" if dtype == BOOL else f"{{0}}.to(tl.{dtype})", dtype, tensor)

    def read(self, element: Tensor | Column) -> Tensor:
        if isinstance(element, Tensor):
            return element
        tile, index, width = self.expand_tile(element.tile, element.count), element.index, get_tile_width(element.count)
        while width := width // 2:  # each split halves the tile into its even and its odd columns
            halves = self.emit(f"tl.split(tl.reshape({{0}}, [BLOCK, {width}, 2]))", tile.dtype, tile)
            tile, index = self.emit(f"{{0}}[{index % 2}]", tile.dtype, halves), index // 2
        return self.emit("tl.reshape({0}, [BLOCK])", tile.dtype, tile)

    def declare_variable(self, initial: Tensor, outermost: bool = False) -> Tensor:
        """A variable that the next loop, or with `outermost` any later statement, assigns to."""
        variable = Tensor(self._make_name("s"), initial.dtype, len(self._lines))
        self._lines[0 if outermost else -1].append(f"{variable.name} = {initial.name}")
        return variable

    @contextlib.contextmanager
    def restrict_lanes(self, active: Tensor) -> Iterator[None]:
        outer, self.active = self.active, active
        yield
        self.active = outer

    @contextlib.contextmanager
    def emit_loop(self, running: Tensor) -> Iterator[None]:
        self._lines, self._tensors = [*self._lines, []], [*self._tensors, {}]
        with self.restrict_lanes(running):
            yield
        body, _ = self._lines.pop(), self._tensors.pop()
        self._lines[-1] += [f"while tl.max({running.name}.to(tl.int32)) > 0:", *(f"    {line}" for line in body)]

    @contextlib.contextmanager
    def schedule_early(self) -> Iterator[None]:
        """Move the lines emitted meanwhile up to their operands, which frees the registers of those sooner."""
        lines, start = self._lines[-1], len(self._lines[-1])
        yield
        for index in range(start, len(lines)):
            names = {"", *_VARIABLE.findall(line := lines.pop(index))}  # "" starts each line of an inner loop
            lines.insert(max((i + 1 for i in range(index) if lines[i].split(" ")[0] in names), default=0), line)

    def get_lines(self) -> list[str]:
        """The body, without the expressions that no statement depends on."""
        lines, live = list[str](), set[str]()
        for line in reversed(self._lines[0] + self.epilogue):
            if (target := line.split(maxsplit=1)[0]) in live or not _VARIABLE.fullmatch(target):
                live.update(_VARIABLE.findall(line))
                lines.append(line)
        return lines[::-1]

    def _make_name(self, prefix: str) -> str:
        self._variable_count += 1
        if self._variable_count > _MAX_LINES:
            raise UnsupportedProgramError(f"one step takes more than {_MAX_LINES:,} scalar operations")
        return f"{prefix}{self._variable_count}"
