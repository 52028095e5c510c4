"""Loads CPU kernels into the process, for as long as an XLA executable refers to them.

A call carries its object code as an attribute. So JAX's compilation caches, in memory and on disk,
identify a kernel by its content, and XLA tells when it can be unloaded.
"""

import base64
import ctypes
import itertools
import threading
from functools import cache
from typing import Any

import jax
import llvmlite.binding as llvm

from jopt.kernel.codegen.module import parse_module, read_template

TARGET_NAME = "jopt_kernel"
# The offset of the table of buffers in `%Job` of cpu_handler.ll.
BUFFER_TABLE_OFFSET = 128
# The version of XLA's FFI that the handler implements, and its functions' positions in XLA_FFI_Api.
FFI_MINOR_VERSION = 4
FFI_FUNCTIONS = {
    "Error_Create": 0,
    "Error_Destroy": 2,
    "State_Set": 7,
    "State_Get": 8,
    "ThreadPool_Schedule": 11,
    "Future_Create": 13,
    "Future_SetAvailable": 14,
}

_lock = threading.Lock()
_library_numbers = itertools.count()
_libraries: list[Any] = []


def _create_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def compile_object(source: str) -> bytes:
    """Machine code for this processor."""
    machine = _create_target_machine()
    with parse_module(source, machine) as module:
        return machine.emit_object(module)


@cache
def _create_linker() -> Any:
    return llvm.create_lljit_compiler(_create_target_machine(), use_jit_link=True)


def _link(builder: Any, *symbols: str) -> Any:
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.add_current_process().link(_create_linker(), f"jopt{next(_library_numbers)}")


def _is_released(library: Any) -> bool:
    return bool(ctypes.c_int64.from_address(library["instance"] + 8).value)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def _load_kernel(text: int, length: int, instance: Any) -> None:
    """Called by XLA. Also unloads the kernels of the executables that it has since destroyed."""
    code = base64.b64decode(ctypes.string_at(text, length))
    with _lock:
        _libraries[:] = itertools.filterfalse(_is_released, _libraries)
        _libraries.append(_link(llvm.JITLibraryBuilder().add_object_img(code), "instance"))
        instance[0] = _libraries[-1]["instance"]


@cache
def _register() -> Any:
    source = read_template("cpu_handler.ll").substitute(
        FFI_FUNCTIONS, minor_version=FFI_MINOR_VERSION
    )
    builder = llvm.JITLibraryBuilder().add_object_img(compile_object(source))
    builder.import_symbol("load_kernel", ctypes.cast(_load_kernel, ctypes.c_void_p).value)
    groups = ("type_id", "type_info"), ("instantiate", "execute")
    library = _link(builder, *groups[0], *groups[1])
    state_type, handlers = (
        {name: jax.ffi.pycapsule(ctypes.c_void_p(library[name])) for name in group}
        for group in groups
    )
    jax.ffi.register_ffi_type(TARGET_NAME, state_type, platform="cpu")  # type: ignore[arg-type]
    jax.ffi.register_ffi_target(TARGET_NAME, handlers, platform="cpu")
    return library


def register_handler() -> None:
    """Make `TARGET_NAME` known to XLA, once."""
    with _lock:
        _register()
