"""Counts what a compiled program does, from its text in XLA's HLO."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
# These name, regroup or await memory, or run other instructions; none is a kernel of its own.
NOT_KERNELS = (
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "add-dependency"),
    *("while", "call", "conditional", "async-start"),
)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) (?P<opcode>[a-z][a-z\d-]*)\((?P<operands>[^)]*)"
)


class Instruction(NamedTuple):
    opcode: str
    result_bytes: int
    operand_bytes: int
    line: str

    @property
    def is_kernel(self) -> bool:
        return self.opcode not in NOT_KERNELS and not self.opcode.endswith("-done")


class Program:
    """The computations of a module, each a list of instructions."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = _parse_instructions(body)
            if entry:
                self._entry = name

    def cycles(self) -> int:
        """The TPU compiler's own estimate for one run. It has none for collectives."""
        return sum(
            runs * int(cycles)
            for instruction, runs in self._walk(self._entry, into_fusions=True)
            for cycles in re.findall(r'"estimated_cycles":"(\d+)"', instruction.line)
        )

    def kernels(self) -> int:
        """How many kernels one run launches on a GPU."""
        return sum(runs for instruction, runs in self._walk(self._entry) if instruction.is_kernel)

    def memory_traffic(self) -> int:
        """The bytes of every kernel's operands and results. This ignores what a cache saves."""
        return sum(
            runs * (instruction.operand_bytes + instruction.result_bytes)
            for instruction, runs in self._walk(self._entry)
            if instruction.is_kernel
        )

    def collectives(self) -> dict[str, int]:
        """The bytes that each kind handles on one device: the whole array that it gathers or reduces."""
        sizes = collections.Counter[str]()
        chains = set()  # on a TPU, a gather that overlaps other work is listed again with each piece of that work
        for instruction, runs in self._walk(self._entry, into_fusions=True):
            kind = instruction.opcode.removesuffix("-start").removesuffix("-done")
            # One that runs beside other work has two halves: the start takes the input, and the end gives the result.
            whole_is_input = kind == "reduce-scatter"
            if kind not in COLLECTIVES or instruction.opcode.endswith("-done" if whole_is_input else "-start"):
                continue
            if chain := re.search(r'chain_id="(\d+)"', instruction.line):
                if (kind, chain[1]) in chains:
                    continue
                chains.add((kind, chain[1]))
            sizes[kind] += runs * (instruction.operand_bytes if whole_is_input else instruction.result_bytes)
        return dict(sorted(sizes.items()))

    def _walk(self, name: str, into_fusions: bool = False, runs: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each instruction that a computation runs, with how often. A loop's body is listed only once."""
        for instruction in self._computations[name]:
            yield instruction, runs
            if loop := re.search(r"condition=%([^\s,]+), body=%([^\s,]+)", instruction.line):
                trips = _trips(instruction, self._computations[loop[1]])
                yield from self._walk(loop[2], into_fusions, runs * trips)
            elif into_fusions or instruction.opcode in ("call", "async-start"):
                attribute = "to_apply" if instruction.opcode == "call" else "calls"
                for callee in re.findall(rf"{attribute}=%([^\s,]+)", instruction.line):
                    yield from self._walk(callee, into_fusions, runs)


def _parse_instructions(body: str) -> list[Instruction]:
    instructions, sizes = [], {}
    for line in body.splitlines():
        if match := _INSTRUCTION.match(line):
            sizes[match["name"]] = _bytes(match["shape"])
            operand_bytes = sum(sizes.get(name, 0) for name in re.findall(r"%([^\s,]+)", match["operands"]))
            instructions.append(Instruction(match["opcode"], sizes[match["name"]], operand_bytes, line))
    return instructions


def _bytes(shape: str) -> int:
    """The size of an array such as "bf16[96,256]", or of a tuple of them."""
    total = 0
    for bits, sizes in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape):
        total += int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
    return total


def _trips(loop: Instruction, condition: list[Instruction]) -> int:
    """How often a loop runs. JAX's counted loops compare a counter with one constant."""
    counts = re.findall(r'known_trip_count":\s*\{"n":\s*"(\d+)"', loop.line)
    counts = counts or [count for each in condition for count in re.findall(r"constant\((\d+)\)", each.line)]
    if len(counts) != 1:
        raise ValueError(f"cannot tell how often this loop runs: {loop.line[:200]}")
    return int(counts[0])
