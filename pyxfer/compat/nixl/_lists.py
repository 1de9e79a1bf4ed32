"""Descriptor lists: made from tuples, arrays or tensors, and sent as plain numbers."""

from __future__ import annotations

import json
import operator
import struct
from array import array
from itertools import chain
from typing import Any, ClassVar, TypeVar

import numpy

from pyxfer._memory import is_tensor
from pyxfer.compat._config import log
from pyxfer.compat._text import as_bytes
from pyxfer.compat.nixl._errors import nixlInvalidParamError, nixlMismatchError, nixlNotFoundError
from pyxfer.compat.nixl._types import DRAM_SEG, MEMORY_TYPES, VRAM_SEG, nixl_mem_t

_List = TypeVar("_List", bound="_DescriptorList")

_HEAD = struct.Struct("<12s ? B 2x Q")  # the mark, whether it registers, the type, the count
_MARK = b"pyxfer-dlist"


def as_words(table: Any) -> Any:
    """An array of integers as contiguous uint64. An int64 may be an address with bit 63 set."""
    if table.dtype.kind not in "iu":
        raise ValueError(f"descriptors must be integers, not {table.dtype}")
    if table.dtype == numpy.int64:
        table = table.view(numpy.uint64)
    return numpy.require(table, numpy.uint64, ["C", "A"])


class _DescriptorList:
    """Three numbers for each descriptor: address, length and device."""

    _WIDTH: ClassVar[int]  # of a descriptor's tuple

    def __init__(self, type: int, descs: Any = 0) -> None:
        """`descs` is a list of tuples, an N x 3 array, or how many empty ones to start with."""
        self._type, self._words = nixl_mem_t(type), array("L")
        self._texts: list[bytes] = []  # of a registration list
        if isinstance(descs, int):
            descs = numpy.zeros((descs, 3), numpy.uint64)
        if isinstance(descs, numpy.ndarray):
            if descs.ndim != 2 or descs.shape[1] != 3:
                raise ValueError(f"descriptors have the shape {descs.shape}, not N x 3")
            self._words.frombytes(as_words(descs).reshape(-1).view(numpy.uint8))
            self._texts = [b""] * (len(descs) if self._WIDTH == 4 else 0)
        else:
            self._words, self._texts = self._convert(descs)

    def _convert(self, descs: Any) -> tuple[array[int], list[bytes]]:
        if set(map(len, descs)) - {self._WIDTH}:
            raise TypeError(f"each descriptor must be a tuple of {self._WIDTH}")
        texts = []
        if self._WIDTH == 4:
            texts = [as_bytes(desc[3]) for desc in descs]
            descs = [desc[:3] for desc in descs]
        try:
            return array("L", list(chain.from_iterable(descs))), texts
        except OverflowError:
            raise TypeError("a descriptor's numbers must be from 0 to 2**64 - 1") from None

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._words) // 3

    def isEmpty(self) -> bool:
        return not self._words

    def _position(self, index: int) -> int:
        if not 0 <= (index := operator.index(index)) < self.descCount():
            raise IndexError(f"the list has no descriptor {index}")
        return index

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        at = self._position(index)
        return *self._words[3 * at : 3 * at + 3], *self._texts[at : at + 1]

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        at = self._position(index)
        self._words[3 * at : 3 * at + 3], self._texts[at : at + 1] = self._convert([desc])

    def append(self, desc: tuple[Any, ...]) -> None:
        words, texts = self._convert([desc])
        self._words += words
        self._texts += texts

    addDesc = append

    def remDesc(self, index: int) -> None:
        at = self._position(index)
        del self._words[3 * at : 3 * at + 3], self._texts[at : at + 1]

    def index(self, desc: tuple[Any, ...]) -> int:
        words, texts = self._convert([desc])
        for at in range(self.descCount()):
            if self[at] == (*words, *texts):
                return at
        raise nixlNotFoundError(f"the list does not hold {desc}")

    def clear(self) -> None:
        self._words, self._texts = array("L"), []

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.descCount()} of {self._type.name}>"


class nixlXferDList(_DescriptorList):
    _WIDTH = 3


class nixlRegDList(_DescriptorList):
    """Each descriptor also has a text, which for a file may be its path."""

    _WIDTH = 4

    def trim(self) -> nixlXferDList:
        trimmed = nixlXferDList(self._type, [])
        trimmed._words = self._words[:]
        return trimmed


class _WrongForm(TypeError):
    """The descriptors have none of NIXL's forms."""


def make_list(kind: type[_List], descs: Any, mem_type: str | None) -> _List | None:
    """As `require_list`, but a wrong form gives None, and a line in the log."""
    try:
        return require_list(kind, descs, mem_type)
    except _WrongForm as error:
        log.error("these are no NIXL descriptors: %s", error)
        return None


def require_list(kind: type[_List], descs: Any, mem_type: str | None) -> _List:
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, _DescriptorList):
        raise _WrongForm(f"a {kind.__name__} is needed, not a {type(descs).__name__}")
    if is_tensor(descs):
        descs = [descs]
    first = descs[0]
    if is_tensor(first):
        return _from_tensors(kind, descs)
    if isinstance(descs, numpy.ndarray):
        if descs.ndim != 2 or descs.shape[1] != 3:
            raise _WrongForm(f"an array must have the shape N x 3, not {descs.shape}")
    elif not isinstance(first, tuple) or len(first) != kind._WIDTH:
        raise _WrongForm(f"each must be a tensor or a tuple of {kind._WIDTH}, not {first!r:.80}")
    if mem_type is None:
        raise _WrongForm("only tensors go without a mem_type")
    return kind(MEMORY_TYPES[mem_type], descs)


def _from_tensors(kind: type[_List], tensors: Any) -> _List:
    if len({tensor.device for tensor in tensors}) > 1:
        raise _WrongForm("the tensors are on several devices")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise _WrongForm("a tensor is not contiguous")
    gpu = tensors[0].get_device()
    rows = [(t.data_ptr(), t.numel() * t.element_size(), max(gpu, 0), b"") for t in tensors]
    return kind(DRAM_SEG if gpu < 0 else VRAM_SEG, [row[: kind._WIDTH] for row in rows])


def serialize(descs: object) -> bytes:
    if not isinstance(descs, _DescriptorList):
        raise nixlInvalidParamError(
            f"only descriptor lists can be serialized, not a {type(descs).__name__}"
        )
    registers = isinstance(descs, nixlRegDList)
    head = _HEAD.pack(_MARK, registers, descs._type, descs.descCount())
    texts = json.dumps([text.hex() for text in descs._texts]) if registers else ""
    return head + descs._words.tobytes() + texts.encode()


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    data = as_bytes(data)
    if data.startswith(b"\x80"):
        raise nixlMismatchError(
            "these descriptors are a pickle, as from NIXL itself, and pyxfer loads none: "
            "start their sender under `pyxfer run --nixl` too"
        )
    try:
        mark, registers, mem_type, count = _HEAD.unpack_from(data)
        descs = (nixlRegDList if registers else nixlXferDList)(mem_type, [])
        end = _HEAD.size + 24 * count
        descs._words.frombytes(data[_HEAD.size : end])
        if registers:
            descs._texts = [bytes.fromhex(text) for text in json.loads(data[end:])]
        is_whole = len(descs._texts) == count if registers else len(data) == end
        if mark == _MARK and is_whole:
            return descs
    except (struct.error, ValueError, TypeError, RecursionError):
        pass
    raise nixlMismatchError("these bytes are not from get_serialized_descs(), or were cut short")
