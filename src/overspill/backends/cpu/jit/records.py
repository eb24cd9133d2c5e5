"""Arrays and records in memory, for kernels that keep state which Python reads and writes too.

A `Record` subclass declares 64-bit fields. In a kernel, reading or assigning a field emits a load or a store. In
Python, the same layout is the NumPy structured type `dtype`.
"""

from typing import Any, ClassVar, Self

import numpy as np

from overspill.backends.cpu.jit.ir_builder import I64, ElementType, Operand, Value, get_bit_width


class ArrayView:
    """Integers at `address`, which are loaded and stored as 64-bit values."""

    def __init__(self, address: Value, element_type: ElementType = I64) -> None:
        self._address = address
        self._element_type = element_type

    def get_address(self, index: Operand) -> Value:
        return self._address + index * (get_bit_width(self._element_type) // 8)

    def __getitem__(self, index: Operand) -> Value:
        return self.get_address(index).load(self._element_type).to(I64)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (operand,) = self._address.builder.broadcast_operands(value)
        self.get_address(index).store(operand.to(self._element_type))


class Record:
    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        fields = {name: field for name, field in vars(cls).items() if isinstance(field, _BaseField)}
        cls.dtype = np.dtype([(name, np.int64, field.shape) for name, field in fields.items()])
        for name, field in fields.items():
            field.offset = cls.dtype.fields[name][1]  # type: ignore[index]

    def __init__(self, address: Value) -> None:
        self.address = address

    @classmethod
    def from_array(cls, array_address: Value, index: Operand) -> Self:
        return cls(array_address + index * cls.dtype.itemsize)


class _BaseField:
    offset: int
    shape: tuple[int, ...] = ()


class Field(_BaseField):
    """An integer or an address that only one thread uses at a time."""

    def __get__(self, record: Record, owner: Any) -> Value:
        return (record.address + self.offset).load(I64)

    def __set__(self, record: Record, value: Operand) -> None:
        ArrayView(record.address + self.offset)[0] = value


class AtomicField(_BaseField):
    """An integer that threads share. Reading the field gives its address, on which to call `Value`'s atomic methods."""

    def __get__(self, record: Record, owner: Any) -> Value:
        return record.address + self.offset


class ArrayField(_BaseField):
    """The address of an array of integers."""

    def __init__(self, element_type: ElementType = I64) -> None:
        self._element_type = element_type

    def __get__(self, record: Record, owner: Any) -> ArrayView:
        return ArrayView((record.address + self.offset).load(I64), self._element_type)


class InlineArrayField(_BaseField):
    """`length` integers within the record."""

    def __init__(self, length: int) -> None:
        self.shape = (length,)

    def __get__(self, record: Record, owner: Any) -> ArrayView:
        return ArrayView(record.address + self.offset)
