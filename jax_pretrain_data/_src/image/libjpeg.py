"""Decodes a part of a JPEG within a kernel, by calling the libjpeg-turbo that Pillow has loaded.

No Python binding decodes many files in one call, or leaves out the pixels above and beside a crop. `decode`
can only succeed or fail, and fails at any warning. After a failure, or without the library, `jpeg.decode`
gives the same pixels or names the cause.
"""

import ctypes
import functools
import sys
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.ranges import find

_int, _long = numba.int32, numba.int64
_NAMES: list[str] = []


def _function(name: str, result: Any, *arguments: Any) -> Any:
    _NAMES.append(name)
    return numba.types.ExternalFunction(
        f"jpd_{name}", result(*arguments)
    )  # Other libjpegs may be loaded too.


_std_error = _function("jpeg_std_error", _long, _long)
_create = _function("jpeg_CreateDecompress", numba.void, _long, _int, _long)
_mem_src = _function("jpeg_mem_src", numba.void, _long, _long, _long)
_read_header = _function("jpeg_read_header", _int, _long, _int)
_start = _function("jpeg_start_decompress", _int, _long)
_crop_scanline = _function("jpeg_crop_scanline", numba.void, _long, _long, _long)
_skip_scanlines = _function("jpeg_skip_scanlines", _int, _long, _int)
_read_scanlines = _function("jpeg_read_scanlines", _int, _long, _long, _int)
_finish = _function("jpeg_finish_decompress", _int, _long)
_destroy = _function("jpeg_destroy_decompress", numba.void, _long)

# The interface of Pillow's wheels, libjpeg.so.62, and the size of its `jpeg_decompress_struct` with 64-bit
# pointers. The library refuses others. Then come that struct's pointers and its ints, each by its index.
_VERSION, _STRUCT_BYTES = 62, 632
_ERRORS, _SOURCE = 0, 5
_WIDTH, _HEIGHT, _OUT_COLOURS, _SCALE_DENOMINATOR, _FANCY_UPSAMPLING, _NEXT_LINE = 12, 13, 16, 18, 25, 42
_ERROR_EXIT, _OUTPUT_MESSAGE = 0, 2  # the pointers of `jpeg_error_mgr`
_RGBX = 7

# One decoding's state is int64 words: that struct, and from these places on the rest.
_ERROR_MANAGER, _JUMP_BUFFER, _CROP, _NEXT_BYTE, _LINES = 96, 128, 256, 257, 258
_MARGIN = 8  # columns beside a crop, since colour is interpolated otherwise at the edges


@functools.cache
def is_available() -> bool:
    """Links the library. No kernel of this module may be called unless that succeeds."""
    try:
        from PIL import _imaging

        library = ctypes.CDLL(_imaging.__file__)  # Its symbols include those of the libraries that it needs.
        # The last came with version 3, and older ones have had faults in skipping lines.
        addresses = [
            ctypes.cast(library[name], ctypes.c_void_p) for name in (*_NAMES, "jpeg12_skip_scanlines")
        ]
    except (ImportError, OSError, AttributeError):
        return False
    for name, address in zip(_NAMES, addresses, strict=False):
        llvmlite.binding.add_symbol(f"jpd_{name}", address.value)
    return sys.platform == "linux" and ctypes.sizeof(ctypes.c_void_p) == 8


@kernel
def decode(
    data: np.ndarray,
    size: tuple[int, int],
    reduction: int,
    is_rough: bool,
    part: tuple[int, int, int],
    is_partial: bool,
    out: np.ndarray,
) -> bool:
    """Writes uint8 `out[top:, left:right, :4]`, where `part` is (top, left, right). The rest is undefined.

    Args:
        size: The height and width that the file must have. `out` is that, `reduction` times smaller.
        is_rough: Whether colour is repeated between its samples, not interpolated.
        is_partial: Whether the file is one run of codes. Only then may `out` end early, and is work spared.
    """
    state = np.zeros(_LINES + len(out), np.int64)
    address: Any = np.int64(state.ctypes.data)
    lines = state[_LINES:]
    for y in range(len(out)):
        lines[y] = np.int64(out.ctypes.data) + y * out.strides[0]
    file: Any = np.int64(data.ctypes.data), len(data)
    is_decoded = _guarded(address, file, size, reduction, is_rough, part, is_partial, out.shape[:2])
    _destroy(address)
    at = state[_NEXT_BYTE] - file[0] - 2  # Reading `state` also keeps it alive until here.
    if not (is_partial and is_decoded):
        return is_decoded
    # The codes below the crop are only skimmed, for the end marker. The decoder may just have passed that.
    while True:
        at = find(data, 0xFF, at) + 1
        if not 0 < at < len(data):
            return False
        if 0 < data[at] < 0xFF:
            return data[at] == 0xD9


@kernel
def _guarded(
    state: int,
    file: tuple[int, int],
    size: tuple[int, int],
    reduction: int,
    is_rough: bool,
    part: tuple[int, int, int],
    is_partial: bool,
    shape: tuple[int, int],
) -> bool:
    """The calls from which libjpeg may jump back. They get only numbers, since a jump would leak arrays."""
    words, ints = array_at(state, _LINES + shape[0], np.int64), array_at(state, 2 * _LINES, np.int32)
    words[_ERRORS] = _std_error(state + 8 * _ERROR_MANAGER)
    words[_ERROR_MANAGER + _ERROR_EXIT] = words[_ERROR_MANAGER + _OUTPUT_MESSAGE] = _jumper()
    if _set_jump(state + 8 * _JUMP_BUFFER):
        return False
    _create(state, _VERSION, _STRUCT_BYTES)
    _mem_src(state, file[0], file[1])
    if _read_header(state, 1) != 1 or ints[_HEIGHT] != size[0] or ints[_WIDTH] != size[1]:
        return False
    ints[_OUT_COLOURS], ints[_SCALE_DENOMINATOR], ints[_FANCY_UPSAMPLING] = _RGBX, reduction, not is_rough
    _start(state)
    if is_partial:
        left, right = max(part[1] - _MARGIN, 0), min(part[2] + _MARGIN, shape[1])
        ints[2 * _CROP], ints[2 * _CROP + 1] = left, right - left
        _crop_scanline(state, state + 8 * _CROP, state + 8 * _CROP + 4)  # It moves `left` to a block's edge.
        for line in range(_LINES, len(words)):
            words[line] += 4 * ints[2 * _CROP]
        _skip_scanlines(state, part[0])
    while ints[_NEXT_LINE] < shape[0]:
        y = ints[_NEXT_LINE]
        if not _read_scanlines(state, state + 8 * (_LINES + y), shape[0] - y):
            return False
    words[_NEXT_BYTE] = array_at(words[_SOURCE], 1, np.int64)[0]
    return is_partial or _finish(state) != 0


@intrinsic
def _set_jump(typing: Any, buffer: Any) -> Any:
    """C's `setjmp`."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.intp_t])
        function = cgutils.get_or_insert_function(builder.module, kind, "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, given)

    return _int(_long), generate


@intrinsic
def _jumper(typing: Any) -> Any:
    """The address of a C function that takes a decoding's state, and jumps to the buffer in it."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        word, module = cgutils.intp_t, builder.module
        jump = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), [word] * 2), "_longjmp")
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [word]), module.get_unique_name("jump"))
        function.linkage = "internal"
        body = ir.IRBuilder(function.append_basic_block())
        body.call(jump, [body.add(function.args[0], word(8 * _JUMP_BUFFER)), word(1)])
        body.unreachable()
        return builder.ptrtoint(function, word)

    return _long(), generate
