"""HIP's runtime through ctypes, in the form of hip-python's calls, for systems on which that has no wheel."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple


class Properties(ctypes.Structure):
    """hipDeviceProp_tR0600, with the fields that hipfire reads."""

    _fields_ = (
        ("name", c_char * 256),
        ("_uuid", c_char * 16),
        ("luid", ctypes.c_ubyte * 8),
        ("_mask", c_uint),
        ("totalGlobalMem", c_size_t),
        ("_limits", c_int * 23),
        ("multiProcessorCount", c_int),
        ("kernelExecTimeoutEnabled", c_int),
        ("integrated", c_int),
        ("_textures", c_int * 46),
        ("pciBusID", c_int),
        ("pciDeviceID", c_int),
        ("pciDomainID", c_int),
        ("_features", c_int * 141),
        ("gcnArchName", c_char * 256),
        ("_more", c_int * 14),
    )


class Out(NamedTuple):
    """An argument through which a function gives a result."""

    kind: Any


_HANDLE = c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipRuntimeGetVersion": (Out(c_int),),
    "hipGetDeviceCount": (Out(c_int),),
    "hipGetDeviceProperties": (Out(Properties), c_int),
    "hipSetDevice": (c_int,),
    "hipMemGetInfo": (Out(c_size_t), Out(c_size_t)),
    "hipMalloc": (Out(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipHostMalloc": (Out(c_void_p), c_size_t, c_uint),
    "hipHostFree": (c_void_p,),
    "hipMemsetAsync": (c_void_p, c_int, c_size_t, _HANDLE),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, _HANDLE),
    "hipStreamCreateWithFlags": (Out(_HANDLE), c_uint),
    "hipStreamQuery": (_HANDLE,),
    "hipStreamSynchronize": (_HANDLE,),
    "hipStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "hipStreamDestroy": (_HANDLE,),
    "hipEventCreate": (Out(_HANDLE),),
    "hipEventRecord": (_HANDLE, _HANDLE),
    "hipEventSynchronize": (_HANDLE,),
    "hipEventDestroy": (_HANDLE,),
    "hipModuleLoadData": (Out(_HANDLE), c_void_p),
    "hipModuleGetFunction": (Out(_HANDLE), _HANDLE, c_char_p),
    "hipModuleLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p),
    "hipModuleUnload": (_HANDLE,),
    "hipStreamBeginCapture": (_HANDLE, c_int),
    "hipStreamEndCapture": (_HANDLE, Out(_HANDLE)),
    "hipGraphInstantiateWithFlags": (Out(_HANDLE), _HANDLE, c_ulonglong),
    "hipGraphLaunch": (_HANDLE, _HANDLE),
    "hipGraphDestroy": (_HANDLE,),
    "hipGraphExecDestroy": (_HANDLE,),
}
_SYMBOLS = {"hipGetDeviceProperties": "hipGetDevicePropertiesR0600"}


class Failure(NamedTuple):
    name: str


class HipBinding:
    """Each function returns a `Failure` or None, and its results. A missing one raises RuntimeError."""

    hipStreamNonBlocking = 1
    hipHostMallocMapped, hipHostMallocCoherent, hipHostMallocNonCoherent = 2, 0x40000000, 0x80000000
    hipMemcpyKind = IntEnum("hipMemcpyKind", {"hipMemcpyHostToDevice": 1, "hipMemcpyDeviceToHost": 2})
    hipStreamCaptureMode = IntEnum("hipStreamCaptureMode", {"hipStreamCaptureModeThreadLocal": 1})

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        signature = SIGNATURES[name]
        try:
            function = self._library[_SYMBOLS.get(name, name)]
        except AttributeError as error:
            raise RuntimeError(error) from None
        function.argtypes = [POINTER(each.kind) if isinstance(each, Out) else each for each in signature]
        outputs = [(at, each.kind) for at, each in enumerate(signature) if isinstance(each, Out)]

        def call(*given: object) -> tuple[Any, ...]:
            arguments, results = list(given), [kind() for _, kind in outputs]
            for (at, _), result in zip(outputs, results, strict=True):
                arguments.insert(at, result)
            return self._failure(function(*arguments)), *(getattr(each, "value", each) for each in results)

        setattr(self, name, call)
        return call

    def _failure(self, status: int) -> Failure | None:
        if not status:
            return None
        self._library.hipGetErrorName.restype = c_char_p
        return Failure(self._library.hipGetErrorName(status).decode())
