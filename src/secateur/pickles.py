"""Reads a pickle as inert data. Nothing is imported and nothing is called.

Where `pickle` would look up a class and call it, this keeps the name and the arguments. Python's
own unpickler is no base for that, even with `find_class` overridden: it still calls methods of
what it builds, hashes whatever it is given, and allocates what the file asks for.

Bytes are read as Latin-1 strings, like Python 2's, so that they look the same in every protocol.
"""

import pickletools
from dataclasses import dataclass, field
from pickle import UnpicklingError
from typing import IO, Any

MAX_PICKLE_STEPS = 4_000_000


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function that the pickle mentions."""

    dotted: str


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """What the pickle would have got by calling `maker`, and would then have put into it."""

    maker: Any
    arguments: Any = ()
    state: Any = None
    items: dict[str | int, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


PERSISTENT = Name("<persistent>")
"""The maker of a reference to data outside the pickle: in a checkpoint, a tensor's storage."""

_ENCODE = Name("_codecs.encode")  # before protocol 3, bytes are written as a call of this
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


def read_pickle(stream: IO[bytes]) -> tuple[Any, list[Any]]:
    """The next pickle in `stream` as containers, `Name`s and `Instance`s, and its persistent ids.

    The stream must be in memory or mapped, so that a false length reads short and costs nothing.
    """
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_PICKLE_STEPS:
                raise UnpicklingError(f"it has more than {MAX_PICKLE_STEPS:,} pickle instructions")
            machine.step(opcode.name, argument)
        return machine.stack.pop(), machine.persistent
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise UnpicklingError("its pickle is cut short or damaged") from error


class _Machine:
    """The pickle virtual machine. Sets become lists, so that nothing nested is ever hashed."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.persistent: list[Any] = []

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.marks.append(self.stack)
                self.stack = []
            case "POP":
                self.take(1) if self.stack else self.marked()
            case "POP_MARK":
                self.marked()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.take(1) if opcode == "APPEND" else self.marked()
                target = self.stack[-1]
                (target.elements if isinstance(target, Instance) else target).extend(values)
            case "SETITEM" | "SETITEMS":
                pairs = _keyed(self.take(2) if opcode == "SETITEM" else self.marked())
                target = self.stack[-1]
                (target.items if isinstance(target, Instance) else target).update(pairs)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self.make(opcode, argument)  # first: it may replace the stack
                self.stack.append(value)

    def make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "DUP":
                return self.stack[-1]
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self.marked()
            case "EMPTY_DICT" | "DICT":
                return _keyed(self.marked() if opcode == "DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.marked() if opcode == "TUPLE" else self.take(_TUPLES[opcode]))
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(self.take(2)))
            case "REDUCE" if self.stack[-2] == _ENCODE:
                return self.take(2)[1][0]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Instance(*self.take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
            case "INST" | "OBJ":
                return Instance(None, self.marked())
            case "BINPERSID":
                self.persistent.append(self.stack[-1])
                return Instance(PERSISTENT, self.stack.pop())
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if any(word in opcode for word in _LITERALS):
                return argument.decode("latin1") if "BYTE" in opcode else argument
        raise ValueError(f"no checkpoint or dataset uses {opcode}")

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def marked(self) -> list[Any]:
        values, self.stack = self.stack, self.marks.pop()
        return values


def _keyed(flat: list[Any]) -> dict[str | int, Any]:
    """Alternating keys and values as a dict, less the entries that no weights are kept under."""
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return {k: v for k, v in pairs if isinstance(k, str) or (isinstance(k, int) and abs(k) < 2**32)}
