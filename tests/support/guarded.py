"""GPU arrays beside unmapped memory, so that a kernel which strays from one faults."""

import ctypes
import types

import jax.numpy as jnp

PAGE = 2 << 20
_PINNED, _DEVICE, _READ_AND_WRITE = 1, 1, 3


def guarded(array, *, at_end):
    """A copy that starts, or ends, where mapped memory does. It is never freed."""
    driver, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64

    def call(name, *arguments):
        status = getattr(driver, name)(*arguments)
        assert status == 0, f"{name} gave {status}"

    context, reserved, handle = ctypes.c_void_p(), word(), word()
    size = -(-array.nbytes // PAGE) * PAGE
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAddressReserve", ctypes.byref(reserved), word(size + 2 * PAGE), word(PAGE), word(0), word(0))
    first = reserved.value + PAGE
    call("cuMemCreate", ctypes.byref(handle), word(size), (ctypes.c_int * 8)(_PINNED, 0, _DEVICE, 0), word(0))
    call("cuMemMap", word(first), word(size), word(0), handle, word(0))
    call("cuMemSetAccess", word(first), word(size), (ctypes.c_int * 3)(_DEVICE, 0, _READ_AND_WRITE), word(1))

    address = first + (size - array.nbytes) * at_end
    call("cuMemcpyHtoD_v2", word(address), ctypes.c_void_p(array.ctypes.data), word(array.nbytes))
    call("cuCtxSynchronize")
    interface = {"shape": array.shape, "typestr": array.dtype.str, "data": (address, False), "version": 2}
    result = jnp.asarray(types.SimpleNamespace(__cuda_array_interface__=interface))
    assert result.unsafe_buffer_pointer() == address
    return result
