"""The text of a `model.mil`, which has no published grammar. Real files follow this one:

program   = "program" "(" version ")" [attributes] "{" function... "}"
function  = "func" name "<" opset ">" "(" type name, ... ")" [attributes] "{" statement... "} -> (" name, ... ");"
statement = [type name, ... "="] op "(" name "=" value, ... ")" [attributes] ";"
value     = name | "(" value, ... ")" | type "(" (nested lists | "BLOBFILE" "(" name "=" value, ... ")") ")"
"""

import math
import re
from collections.abc import Iterator

import numpy as np

from ...engine.errors import MelencError
from .syntax import ELEMENTS, Blob, Function, Inline, Statement, Type, Value, Variable

DEEPEST_NESTING, HIGHEST_RANK, MOST_ELEMENTS = 32, 8, 2**28

# A tensor's type is one token, which halves their number.
TENSOR = r"tensor\s*<\s*(\w++)\s*,\s*\[([\d\s,?]*+)\]\s*>"
TOKEN = re.compile(rf'\s*+(->|{TENSOR}|[\w.+@-]++|"(?:[^"\\\n]|\\.)*+"|\S|\Z)', re.ASCII)
CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


def parse(text: str) -> dict[str, Function]:
    """The program's functions by name."""
    return _Parser(text).program()


def _number(word: str, element: str) -> float:
    if element == "bool":
        return ("false", "true").index(word)
    if Type(element).is_float:
        return float.fromhex(word) if "x" in word else float(word)
    size = 2 ** ELEMENTS[element].bits
    lowest = 0 if element.startswith("u") else -size // 2
    if not lowest <= int(word) < lowest + size:
        raise ValueError(word)
    return int(word)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._matches = text, TOKEN.finditer(text)
        self._match = next(self._matches)
        self._token: str = self._match[1]  # "" at the end
        self._counted, self._lines = 0, 1
        self._types: dict[str, Type] = {}
        self._arrays: dict[tuple[Type, tuple[float, ...]], Inline] = {}

    def _line(self) -> int:
        self._lines += self._text.count("\n", self._counted, position := self._match.start(1))
        self._counted = position
        return self._lines

    def _error(self, problem: str) -> MelencError:
        column = self._match.start(1) - self._text.rfind("\n", 0, self._match.start(1))
        return MelencError(f"line {self._line()}, column {column}: {problem}")

    def _expected(self, what: str) -> MelencError:
        return self._error(f"expected {what}, not {repr(self._token[:40]) if self._token else 'the end of the file'}")

    def _advance(self) -> str:
        token, self._match = self._token, next(self._matches, self._match)
        self._token = self._match[1]
        return token

    def _expect(self, *tokens: str) -> None:
        for token in tokens:
            if self._token != token:
                raise self._expected(repr(token))
            self._advance()

    def _name(self) -> str:
        if not self._token.replace("@", "_").isidentifier():
            raise self._expected("a name")
        return self._advance()

    def _items(self, opener: str) -> Iterator[None]:
        """Stop at each item between brackets, for the caller to parse it."""
        self._expect(opener)
        closer = CLOSERS[opener]
        if self._token != closer:
            yield
            while self._token == ",":
                self._advance()
                yield
        self._expect(closer)

    def _deeper(self, depth: int) -> int:
        if depth >= DEEPEST_NESTING:
            raise self._error(f"brackets are nested more than {DEEPEST_NESTING} deep")
        return depth + 1

    def _skip_brackets(self, depth: int) -> None:
        closer = CLOSERS[self._token]
        self._advance()
        while self._token != closer:
            if self._token in CLOSERS:
                self._skip_brackets(self._deeper(depth))
            elif self._token in ("", '"', *CLOSERS.values()):
                raise self._expected(repr(closer))
            else:
                self._advance()
        self._advance()

    def program(self) -> dict[str, Function]:
        self._expect("program", "(")
        if not re.fullmatch(r"1\.\d+", self._token):
            raise self._expected("a version such as 1.0 or 1.3")
        self._advance()
        self._expect(")")
        self._attributes()
        self._expect("{")
        functions: dict[str, Function] = {}
        while self._token != "}" or not functions:
            self._expect("func")
            if self._token in functions:
                raise self._error(f"the function {self._token} is defined twice")
            name = self._name()
            functions[name] = self._function()
        self._advance()
        if self._token:
            raise self._expected("the end of the file")
        return functions

    def _function(self) -> Function:
        self._expect("<")
        self._name()
        self._expect(">")
        inputs = dict(self._declaration() for _ in self._items("("))
        attributes, statements = self._attributes(), []
        self._expect("{")
        while self._token != "}":
            statements.append(self._statement())
        self._expect("}", "->")
        outputs = [self._name() for _ in self._items("(")]
        self._expect(";")
        return Function(inputs, attributes, statements, outputs)

    def _declaration(self) -> tuple[str, Type]:
        declared = self._type()
        return self._name(), declared

    def _statement(self) -> Statement:
        line, first, results = self._line(), self._type(), []
        if self._token == "(":  # that was an op with no results
            op = first.element
        else:
            results.append((self._name(), first))
            while self._token == ",":
                self._advance()
                results.append(self._declaration())
            self._expect("=")
            op = self._name()
        arguments = self._arguments("(", 0) | self._attributes()
        if op in ("cond", "while_loop"):
            raise self._error(f"the op {op} is not supported")
        self._expect(";")
        return Statement(op, results, arguments, line)

    def _attributes(self) -> dict[str, Value]:
        return self._arguments("[", 0) if self._token == "[" else {}

    def _arguments(self, opener: str, depth: int) -> dict[str, Value]:
        arguments = {}
        for _ in self._items(opener):
            if self._token in arguments:
                raise self._error(f"the argument {self._token} is given twice")
            key = self._name()
            self._expect("=")
            arguments[key] = self._value(depth)
        return arguments

    def _type(self) -> Type:
        if self._match[2] is None:
            word = self._name()
            if self._token == "<":
                if word == "tensor":
                    raise self._error("expected a tensor's type, such as tensor<fp16, [1, 80]>")
                self._skip_brackets(0)
            return Type(word)
        if self._token not in self._types:
            self._types[self._token] = self._tensor_type(self._match[2], self._match[3])
        return self._types[self._advance()]

    def _tensor_type(self, element: str, dimensions: str) -> Type:
        sizes = [size.strip() for size in dimensions.replace("?", "1").split(",")] if dimensions.strip() else []
        if len(sizes) > HIGHEST_RANK:
            raise self._error(f"a tensor has {len(sizes)} axes; the most is {HIGHEST_RANK}")
        if not all(map(str.isdigit, sizes)):
            raise self._expected("a shape of whole numbers")
        if any(len(size) > 18 for size in sizes) or math.prod(max(int(size), 1) for size in sizes) > MOST_ELEMENTS:
            raise self._error(f"a tensor of shape [{dimensions[:80]}] has more than {MOST_ELEMENTS:,} elements")
        return Type(element, tuple(map(int, sizes)), "?" in dimensions)

    def _value(self, depth: int) -> Value:
        if self._token == "(":
            return [self._value(self._deeper(depth)) for _ in self._items("(")]
        is_word, declared = self._match[2] is None, self._type()
        if is_word and self._token != "(":
            return Variable(declared.element)
        if self._token == "(" and declared.element not in ELEMENTS and declared != Type("string"):
            self._skip_brackets(depth)
            return None
        self._expect("(")
        value: Value
        if declared.element == "string":
            if len(self._token) < 2 or self._token[0] != '"':
                raise self._expected("a string")
            value = self._advance()[1:-1]
        else:
            value = self._blob(declared, depth) if self._token == "BLOBFILE" else self._array(declared, depth)
        self._expect(")")
        return value

    def _blob(self, declared: Type, depth: int) -> Blob:
        self._advance()
        match self._arguments("(", self._deeper(depth)):
            case {"path": str(path), "offset": Inline(Type("uint64", ()), offset)}:
                return Blob(declared, path, int(offset))
        raise self._error("a BLOBFILE needs a path and a uint64 offset")

    def _array(self, declared: Type, depth: int) -> Inline:
        numbers = tuple(self._numbers(declared.element, depth))
        if len(numbers) != math.prod(declared.shape):
            raise self._error(f"{len(numbers)} values are given for a tensor of shape {declared.shape}")
        if (declared, numbers) not in self._arrays:
            with np.errstate(over="ignore"):
                array = np.array(numbers, ELEMENTS[declared.element].dtype).reshape(declared.shape)
            self._arrays[declared, numbers] = Inline(declared, array)
        return self._arrays[declared, numbers]

    def _numbers(self, element: str, depth: int) -> list[float]:
        if self._token == "[":
            depth = self._deeper(depth)
            return [number for _ in self._items("[") for number in self._numbers(element, depth)]
        try:
            number = _number(self._token, element)
        except (ValueError, OverflowError):
            raise self._expected(f"a value of type {element}") from None
        self._advance()
        return [number]
