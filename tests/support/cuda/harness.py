"""The driver API from Python, and small kernels written in PTX, for the emulator's own tests."""

import ctypes
from ctypes import byref, c_char_p, c_uint64

import numpy as np

from support.cuda import emulator

# A kernel has its parameters in %a0, %a1 and so on, and its thread's index in %t, and as 64 bits in %T.
KERNEL = """
.version 8.5
.target sm_{sm}
.address_size 64
{declarations}
.visible .entry test({parameters}) {directives}
{{
    .reg .pred %p<8>;
    .reg .b16 %h<16>;
    .reg .b32 %r<32>, %t;
    .reg .b64 %d<16>, %a<8>, %T, %at;
    mov.u32 %t, %tid.x;
    cvt.u64.u32 %T, %t;
    {loads}
    {body}
    ret;
}}
"""
REGISTERS = {1: "%h", 2: "%h", 4: "%r", 8: "%d"}


class DriverError(Exception):
    pass


def call(name, *arguments):
    """Integers are passed as 64 bits, which suits every integer, address and handle."""
    library, text = emulator.library(), c_char_p()
    words = [c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
    if status := getattr(library, name)(*words):
        library.cuGetErrorString(status, byref(text))
        raise DriverError(text.value.decode())


def get(name, *arguments):
    """For a call whose first argument receives its result."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def use_device(ordinal):
    call("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", ordinal))


def upload(array):
    array = np.ascontiguousarray(array)
    address = get("cuMemAlloc_v2", array.nbytes)
    call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)
    return address


def download(address, like):
    array = np.empty(like.shape, like.dtype)
    call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)
    return array


def kernel(body, parameters=0, declarations="", directives="", sm=80):
    ptx = KERNEL.format(
        sm=sm,
        declarations=declarations,
        directives=directives,
        parameters=", ".join(f".param .u64 p{index}" for index in range(parameters)),
        loads="".join(f"ld.param.u64 %a{index}, [p{index}];" for index in range(parameters)),
        body=body,
    )
    return get("cuModuleGetFunction", get("cuModuleLoadData", ptx.encode()), b"test")


def parameter_list(values):
    return (ctypes.POINTER(c_uint64) * len(values))(*(ctypes.pointer(c_uint64(value)) for value in values))


def launch(function, *addresses, grid=(1, 1, 1), block=(32, 1, 1), shared=0, stream=0):
    call("cuLaunchKernel", function, *grid, *block, shared, stream, parameter_list(addresses), 0)


def run(body, *arrays, threads=32, blocks=1, shared=0, **options):
    """Runs a kernel on copies of the arrays, and returns what became of the first."""
    addresses = [upload(array) for array in arrays]
    function = kernel(body, len(arrays), **options)
    launch(function, *addresses, grid=(blocks, 1, 1), block=(threads, 1, 1), shared=shared)
    call("cuCtxSynchronize")
    return download(addresses[0], arrays[0]) if arrays else None


def apply(opcode, dtype, *sources, sm=80):
    """One instruction, with a thread for each element. A source that is text is written as it is."""
    result = np.zeros(len(sources[0]), dtype)
    arrays, operands, lines = [result], [], []
    for source in sources:
        if not isinstance(source, str):
            index, size = len(arrays), source.itemsize
            arrays.append(source)
            source = f"{REGISTERS[size]}{index}"
            lines.append(f"mad.lo.u64 %at, %T, {size}, %a{index}; ld.global.b{8 * size} {source}, [%at];")
        operands.append(source)
    size = result.itemsize
    register = f"{REGISTERS[size]}0"
    if result.dtype == bool:
        lines.append(f"{opcode} %p0, {', '.join(operands)}; selp.b16 {register}, 1, 0, %p0;")
    else:
        lines.append(f"{opcode} {register}, {', '.join(operands)};")
    lines.append(f"mad.lo.u64 %at, %T, {size}, %a0; st.global.b{8 * size} [%at], {register};")
    return run("\n".join(lines), *arrays, threads=len(result), sm=sm)


def store(register):
    """PTX that puts a 32-bit register in the thread's element of the first array."""
    return f"mad.lo.u64 %at, %T, 4, %a0; st.global.b32 [%at], {register};"
