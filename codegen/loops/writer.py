"""What all printers of the loop IR share: indented lines, and a name for each thing that is defined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import ClassVar

from latebind.codegen.loops.statements import Block, Let, Statement
from latebind.codegen.loops.terms import Extent, Linear, Local, Name, Term
from latebind.lowering.tensor_ir import sizes
from latebind.lowering.tensor_ir.printer import affine_text, bracketed
from latebind.lowering.tensor_ir.sizes import Symbol


class _Names(dict[Name, str]):
    def __missing__(self, name: Name) -> str:
        """A tensor that the host reads has no definition in the loop IR, and keeps the program's name."""
        assert not name.is_numbered
        return name.name


class Writer:
    indent: ClassVar[str]
    # A definition that may be written where it is read is, if it is no longer than this.
    longest_inline: ClassVar[int]
    # What the target calls floor division, minimum and maximum in a size.
    size_functions: ClassVar[tuple[str, str, str]]

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names = _Names()
        self._margin = ""
        self._counts: Counter[str] = Counter()
        self._extents: dict[Extent, str] = {}

    def statement(self, statement: Statement) -> None:
        raise NotImplementedError

    def term(self, term: Term) -> str:
        raise NotImplementedError

    def definition(self, local: Local, text: str) -> str:
        """The line that gives a local its value."""
        return f"{self.define(local)} = {text}"

    # Names

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def define(self, name: Name) -> str:
        self.names[name] = self.fresh(name.name) if name.is_numbered else name.name
        return self.names[name]

    def symbol(self, symbol: Symbol) -> str:
        """The host's name for a size."""
        return symbol.name

    # Terms

    def tight(self, term: Term) -> str:
        """`term` as the operand of an operator."""
        text = self.term(term)
        return f"({text})" if text.startswith("-") else bracketed(text)

    def listed(self, terms: Iterable[Term | None]) -> str:
        return ", ".join(self.term(term) for term in terms if term is not None)

    def extent(self, extent: Extent) -> str:
        if extent not in self._extents:
            held = extent.symbols
            name: Callable[[Symbol], str] = (lambda s: self.names[held[s]]) if held else self.symbol
            self._extents[extent] = sizes.to_text(extent.size, name, self.size_functions)
        return self._extents[extent]

    def linear(self, linear: Linear) -> str:
        terms = [(self.tight(term), self.term(scale)) for term, scale in linear.terms]
        return affine_text(terms, self.term(linear.constant))

    def address(self, buffer: Name, position: Term) -> str:
        return f"{self.names[buffer]} + {bracketed(self.term(position), '+-')}".removesuffix(" + 0")

    # Statements

    def line(self, *lines: str) -> None:
        self.lines += [self._margin + line for line in lines]

    def block(self, block: Block) -> None:
        for statement in block:
            if not isinstance(statement, Let):
                self.statement(statement)
                continue
            text = self.term(statement.value)
            if statement.local.may_inline and len(text) <= self.longest_inline:
                self.names[statement.local] = text
            else:
                self.line(self.definition(statement.local, text))

    def indented(self, block: Block) -> None:
        outer, self._margin = self._margin, self._margin + self.indent
        self.block(block)
        self._margin = outer

    def nested(self, opening: str, block: Block, *closing: str) -> None:
        self.line(opening)
        self.indented(block)
        self.line(*closing)
