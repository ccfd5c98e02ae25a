"""Reads cycle estimates and collectives out of a compiled TPU program's text."""

import collections
import math
import re

_COLLECTIVE = re.compile(r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-done)?\(")


def program_cost(text: str) -> collections.Counter[str]:
    """The "cycles" of one run, and the bytes that each kind of collective handles on a chip.

    A loop's body is listed once, so it is multiplied by its trips. A collective counts as the whole array
    that it gathers or reduces.
    """
    blocks = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in blocks}
    chains = set()  # a gather that overlaps other work is listed again with each piece of that work

    def cost(name: str) -> collections.Counter[str]:
        total = collections.Counter[str]()
        for line in bodies[name].splitlines():
            total["cycles"] += sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', line)))
            if found := _COLLECTIVE.search(line):
                chain = (found[2], *re.findall(r'chain_id="(\d+)"', line))
                if len(chain) == 1 or chain not in chains:
                    total[found[2]] += _bytes(found[1]) * (_group_size(line) if found[2] == "reduce-scatter" else 1)
                chains.add(chain)
            if loop := re.search(r"condition=%([^\s,]+), body=%([^\s,]+)", line):
                trips = _trips(line, bodies[loop[1]])
                total.update({kind: trips * amount for kind, amount in cost(loop[2]).items()})
            for callee in re.findall(r"calls=%([^\s,]+)", line):
                total.update(cost(callee))
        return total

    return cost(next(name for entry, name, _ in blocks if entry))


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
    return sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def _group_size(line: str) -> int:
    listed = re.search(r"replica_groups=\{\{([\d,]+)\}", line)
    return listed[1].count(",") + 1 if listed else int(re.findall(r"replica_groups=\[\d+,(\d+)\]", line)[0])


def _trips(line: str, condition: str) -> int:
    """JAX's counted loops compare a counter with one constant."""
    counts = re.findall(r'known_trip_count":\{"n":"(\d+)"', line) or re.findall(r"constant\((\d+)\)", condition)
    if len(counts) != 1:
        raise ValueError(f"cannot tell how often this loop runs: {line[:200]}")
    return int(counts[0])
