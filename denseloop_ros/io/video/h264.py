"""Detects packet loss in an H.264 stream from `frame_num` in its slice headers.

FFmpeg conceals such a loss, and decodes later frames against a stale reference (ITU-T H.264, 7.3
and 7.4.3).
"""

from collections.abc import Iterable

_SLICE, _IDR_SLICE, _SEQUENCE_PARAMETERS = 1, 5, 7
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class FrameCounter:
    def __init__(self) -> None:
        self._frame_num_bits = 0  # 0 until a sequence parameter set arrives.
        self._plane_bits = 0
        self._last_frame_num: int | None = None

    def is_continuous(self, units: Iterable[bytes]) -> bool:
        """Whether no reference frame is missing before the packet with these NAL `units`."""
        try:
            for unit in units:
                kind = unit[0] & 31
                if kind == _SEQUENCE_PARAMETERS:
                    self._read_parameters(_BitReader(unit))
                elif kind in (_SLICE, _IDR_SLICE) and self._frame_num_bits:
                    return (
                        self._check_frame_num(_BitReader(unit), is_reference=unit[0] > 31)
                        or kind == _IDR_SLICE
                    )
        except ValueError:
            return False
        return True

    def _check_frame_num(self, header: "_BitReader", is_reference: bool) -> bool:
        for _ in ("first_mb_in_slice", "slice_type", "pic_parameter_set_id"):
            header.read_exp_golomb()
        header.read_bits(self._plane_bits)
        number, last = header.read_bits(self._frame_num_bits), self._last_frame_num
        self._last_frame_num = number if is_reference else number - 1
        return last is None or (number - last) % 2**self._frame_num_bits <= 1

    def _read_parameters(self, unit: "_BitReader") -> None:
        profile = unit.read_bits(24) >> 16
        unit.read_exp_golomb()  # The set's id.
        self._plane_bits = 0
        if profile in _HIGH_PROFILES:
            is_444 = unit.read_exp_golomb() == 3
            self._plane_bits = 2 * unit.read_bits(is_444)
            (
                unit.read_exp_golomb(),
                unit.read_exp_golomb(),
                unit.read_bits(1),
            )  # Bit depths, and a flag.
            for index in range(unit.read_bits(1) * (12 if is_444 else 8)):
                _skip_scaling_list(unit, unit.read_bits(1) * (16 if index < 6 else 64))
        self._frame_num_bits = min(unit.read_exp_golomb() + 4, 16)


class _BitReader:
    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\0\0\3", b"\0\0")
        self._value, self._remaining_bits = int.from_bytes(payload, "big"), 8 * len(payload)

    def read_bits(self, count: int) -> int:
        if count > self._remaining_bits:
            raise ValueError("the unit ends early")
        self._remaining_bits -= count
        bits, self._value = (
            self._value >> self._remaining_bits,
            self._value & ((1 << self._remaining_bits) - 1),
        )
        return bits

    def read_exp_golomb(self) -> int:
        """Read a code in which as many bits follow the first 1 as there are zeros before it."""
        return self.read_bits(2 * (self._remaining_bits - self._value.bit_length()) + 1) - 1


def _skip_scaling_list(unit: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = unit.read_exp_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -(code // 2))) % 256
        if not scale:
            return
