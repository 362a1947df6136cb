"""The pieces that random Python programs are made of, and the classes and globals that they use.

A program takes `x`, floats of any length, and `y`, four integers. It draws on `BASE` and a few `FEATURES`.
Each `$name` becomes a line of the table of that name, chosen anew each time. Whatever is stored is
reduced modulo a small number, so that float32 stays exact and no integer overflows.

A table's lines are expressions, except those of `setup` and `step`, where ` ; ` parts statements.
"""

import collections  # noqa: F401 (the programs use these)
import dataclasses
import math  # noqa: F401
import types  # noqa: F401

import numpy as np  # noqa: F401
import torch


def _tables(**texts):
    return {name: [line.strip() for line in text.strip().splitlines()] for name, text in texts.items()}


BASE = _tables(
    setup="n = $k ; t = y.float()",
    result="n, t",
    k="1\n2\n3\n4",
    c="-1\n0\n1\n2",
    i="0\n1\n2\n3",
    int="""
        n
        $k
        y[$i].item()
        int(x.sum())
        (x > $c).sum().item()
        len(x[x > $c])
        len(x)
    """,
    number="""
        $int
        $int
        $int
        ($int + $int)
        ($int * $int - $k)
        ($int // $k)
        ($int // -$k)
        ($int % -$k)
        ($int // (abs($int) + 1))
        divmod($int, $k)[1]
        min($int, $int)
        max($int, $c)
        round($int * 7, -1)
        ($int ** 2)
        ($int & 5)
        ($int >> 1)
        ($int or $k)
        int($fact)
        ($int if $fact else -$int)
    """,
    fact="""
        (x.sum() > $c)
        (x > $k).any()
        (y[$i] > $c)
        (y[$i] > $c)
        ($int > $c)
        ($int % 2 == 0)
        ($int != $int)
        ($c < $int <= $k)
        ($int in (0, 2))
    """,
    test="""
        $fact
        $fact
        $fact
        not $fact
        $fact and $fact
        $fact or $fact
    """,
    # Four floats.
    vector="""
        t
        y.float()
        (t * $int)
        (y + x.sum())
        t.flip(0)
    """,
    step="""
        n = $number % 17
        t = ($vector + $number) % 7
    """,
    # Seldom chosen, since a call that raises shows little else.
    failure="""
        raise ValueError("rejected")
        n = $int // $int
        n = y[$int].item()
    """,
    # `{}` is the loop's variable, which the body may use as an integer.
    loop="""
        for {} in range($number % 4)
        for {} in range($int % 3, $c, -1)
        for {} in range(2)
        for {} in y[y > $c].tolist()
        for {}, _ in enumerate(x[x > $c][:4])
        for {}, _ in zip(y.tolist(), x)
    """,
)


def _integer_in(place, setup):
    return _tables(
        setup=setup,
        int=place,
        result=place,
        step=f"{place} = $number % 17\n{place} += $number % 5",
    )


def _vector_in(place, setup):
    return _tables(
        setup=setup,
        vector=place,
        result=f"{place} * 1",
        step=f"""
            {place} = ($vector + $k) % 7
            {place} += $vector % 3
            {place}[$i] = $number % 7
        """,
    )


# What can hold a value: the place, and the setup that leaves `{}` there.
_HOLDERS = {
    "attribute": ("plain.value", "plain = Plain({})"),
    "slot": ("slotted.value", "slotted = Slotted({})"),
    "dataclass": ("record.value", "record = Record({})"),
    "property": ("managed.value", "managed = Managed({})"),
    "namespace": ("space.value", "space = types.SimpleNamespace(value={})"),
    "nested object": ("outer.value[0].value", "outer = Plain([Slotted({})])"),
    "dict": ('table["key"]', "table = dict(key={}, other=0)"),
    "list": ("cells[1]", "cells = [None, {}]"),
    "deque": ("queue[0]", "queue = collections.deque([{}])"),
    "global": ("VALUE", "global VALUE ; VALUE = {}"),
    "global object": ("SETTINGS.value", "SETTINGS.value = {}"),
    "global dict": ('REGISTRY["key"]', 'REGISTRY["key"] = {}'),
    "class attribute": ("Defaults.value", "Defaults.value = {}"),
    "module attribute": ("self.value", "self.value = {}"),
}
# A program has at most one of each pair.
HOLDERS = [
    (_integer_in(place, setup.format("$k")), _vector_in(place, setup.format("y * 1.0")))
    for place, setup in _HOLDERS.values()
]

FEATURES = {
    "global set by a helper": _tables(
        setup="set_hidden($k)", int="get_hidden()", result="get_hidden()", step="set_hidden($number % 17)"
    ),
    "closure": _tables(
        setup="bump, peek = counter($k)", int="peek()\nbump($k)", result="peek()", step="bump($number)"
    ),
    "method that decides": _tables(
        setup="best = Plain(0)", int="best.value", result="best.value", step="best.raise_to($number % 17)"
    ),
    "two names for an object": _tables(
        setup="first = second = Record($k) ; third = Record(0)",
        int="first.value\nsecond.value",
        fact="(second is first)",
        result="first.value, second.value, third.value",
        step="""
            first.value += $k
            second.value = $number % 17
            second.value += 1
            second = third
        """,
    ),
    "object that data picks": _tables(
        setup="tracks = [Record(0), Record(1), Record(2)]",
        int="tracks[$int % 3].value",
        result="[track.value for track in tracks]",
        step="""
            tracks[$int % 3].value += 1
            picked = tracks[$int % 2] ; picked.value = $number % 17
            (tracks[0] if $fact else tracks[2]).value += $k
        """,
    ),
    "list that data indexes": _tables(
        setup="counts = [0, 1, 2]",
        int="counts[$int % 3]\nmax(counts)\ncounts[-1]",
        result="counts",
        step="""
            counts[$int % 3] += 1
            counts[0], counts[2] = counts[2], $number % 17
            counts.reverse()
        """,
    ),
    "dict that data indexes": _tables(
        setup='tally = {0: 0, 1: 5} ; names = {"k0": 3, "k1": 7}',
        int="""
            tally[$int % 2]
            tally.get($int % 3, -1)
            names[f"k{n % 2}"]
            names.get("k{}".format(n % 3), 1)
            len(str(n - 5))
        """,
        fact='($int in tally)\nf"{n - 3}".startswith("-")',
        result="tally[0], tally[1]",
        step="tally[$int % 2] += $k\ntally.update({1: $number % 17})",
    ),
    "set": _tables(
        setup="seen = {0}",
        int="len(seen)",
        fact="(1 in seen)",
        result="len(seen)",
        step="seen.add($i)\nseen.discard(0)",
    ),
    "NumPy array": _tables(
        setup="array = np.arange(4)",
        int="int(array[$i])",
        result="array.tolist()",
        step="array[$i] = $k\narray += 1",
    ),
    "growing list of numbers": _tables(
        setup="found = [$k]",
        int="len(found)\nfound[-1]\nfound[0]\n(sum(found) % 17)\nfound.count($k)",
        result="torch.tensor(found)",
        step="""
            found.append($number % 17)
            found.append($number % 17)
            found.extend(y[y > $c].tolist())
            found += [$k, $int % 5]
            found[0] = $number % 17
            found.sort()
            found.append($k) ; n = found.pop(0)
            found = [1] + [item + 1 for item in found if item > $c]
        """,
    ),
    "growing list of tensors": _tables(
        setup="rows = [y * 1.0]",
        int="len(rows)",
        vector="rows[-1]\nrows[0]\nsum(rows)",
        result="torch.stack(rows)",
        step="""
            rows.append($vector % 5)
            rows.append($vector % 5)
            rows.append(t)
            rows[-1] = $vector % 5
            rows[0].add_(1)
        """,
    ),
    "two names for a tensor": _tables(
        setup="u = y * 2.0 ; v = u",
        vector="u\nv",
        fact="(u is v)",
        result="u * 1, v * 1",
        step="""
            u += $k
            v.neg_()
            v[$i] = $number % 7
            v = $vector % 5
            v = u
            v = u.contiguous()
            u, v = v, u
        """,
    ),
    "views": _tables(
        setup="grid = torch.zeros(3, 4) ; row = grid[1] ; column = grid[:, 2]",
        int="int(column.sum())",
        vector="row\ngrid[$int % 3]",
        result="grid, row * 1",
        step="""
            row += $vector % 3
            column.fill_($number % 7)
            grid[$int % 3] = $vector % 7
            grid.T[$i] -= 1
            grid[grid > $k] = $c
            row = grid[2]
        """,
    ),
    "writes to an argument": _tables(
        step="""
            x.neg_()
            x[x > $c] -= 1
            x[:2] = $number % 5
            y[$i] = $number % 5
            y -= 1
        """
    ),
    "tensor that changes size": _tables(
        setup="kept = x * 1",
        int="len(kept)\nint(kept.sum()) % 17",
        result="kept",
        step="""
            kept = kept[kept > $c]
            kept = kept[1:] + 1
            kept = kept[: $number % 5] * 1
            kept = torch.cat([kept, $vector % 5])
        """,
    ),
    "iterators": _tables(
        setup="fixed = iter([3, 1, 4, 1, 5]) ; stream = iter(y[y > $c].tolist())",
        result="next(fixed, -1)",
        step="n = next(fixed, 0)\nn = next(stream, 0)\nn = sum(item * 2 for item in stream) % 17",
        loop="for {} in stream\nfor {} in fixed\nfor {} in multiples($k)",
    ),
    "floats": _tables(
        setup="f = (x.sum() / x.double().sum()).item() + y[0].item() / 4 ; g = 0.5",
        float="g\ng\n0.1\n($int / 4)\n(y[$i].double() / 10).item()",
        int="int($float)\nround($float)\nmath.floor($float)",
        # `f` is NaN if `x` sums to 0.
        fact="(f < $float)\n(not f >= $float)\n(f != f)\nmath.isnan(f)\n($float == $float)",
        result="torch.tensor(f, dtype=torch.float64), torch.tensor(g, dtype=torch.float64)",
        step="""
            g = ($float * $float - $float) % 8
            g = $float // 0.1 % 8
            g = ($float + 1e17) - 1e17
            g = $float % -0.75
            g = math.sqrt(abs($float))
            f = max(f, $float)
            f = min($float, f)
        """,
    ),
    "optional value": _tables(
        setup="last = None",
        int="(0 if last is None else last)",
        fact="(last is None)",
        result="-1 if last is None else last",
        step="last = $number % 17\nlast = $number % 17\nlast = None",
    ),
    "state between calls": _tables(
        vector="self.total\nself.history[0]",
        result="self.total * 1, self.history * 1",
        step="""
            self.total += $vector % 3
            self.total = (self.total + $vector) % 7
            self.total.data = $vector % 7
            self.history[$int % 2] = $vector % 7
            self.history.copy_(self.history.flip(0))
        """,
    ),
}

# Each program has a copy of this, so that its globals are its own.
PRELUDE = """\
from fuzz.python_grammar import *

VALUE, HIDDEN, SETTINGS, REGISTRY = 0, 0, Plain(0), {"key": 0}


class Defaults:
    value = 0


def set_hidden(value):
    global HIDDEN
    HIDDEN = value


def get_hidden():
    return HIDDEN
"""


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("history", torch.ones(2, 4))


class Plain:
    def __init__(self, value):
        self.value = value

    def raise_to(self, value):
        if value > self.value:
            self.value = value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Record:
    value: object


class Managed:
    def __init__(self, value):
        self._values = {"value": value}

    @property
    def value(self):
        return self._values["value"]

    @value.setter
    def value(self, value):
        self._values["value"] = value


def counter(count):
    def bump(step):
        nonlocal count
        count = (count + step) % 17
        return count

    return bump, lambda: count


def multiples(step):
    yield from (step, 2 * step)
