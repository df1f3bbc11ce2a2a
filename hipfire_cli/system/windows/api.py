"""The Windows functions that Python does not wrap, and who owns a file or a process."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from functools import cache
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

OWNER, PERMISSIONS = 1, 4  # parts of a security descriptor
_INVALID_HANDLE = HANDLE(-1).value
_QUERY_PROCESS, _QUERY_TOKEN, _TOKEN_USER, _SDDL_REVISION = 0x1000, 8, 1, 1
_P = c_void_p
# Each gives null, false or an invalid handle on failure.
_KERNEL = {
    "CloseHandle": (BOOL, HANDLE),
    "CreateEventW": (HANDLE, _P, BOOL, BOOL, LPCWSTR),
    "CreateFileW": (HANDLE, LPCWSTR, DWORD, DWORD, _P, DWORD, DWORD, HANDLE),
    "GetConsoleMode": (BOOL, HANDLE, POINTER(DWORD)),
    "GetNamedPipeServerProcessId": (BOOL, HANDLE, POINTER(DWORD)),
    "GetOverlappedResult": (BOOL, HANDLE, _P, POINTER(DWORD), BOOL),
    "OpenProcess": (HANDLE, DWORD, BOOL, DWORD),
    "ReadFile": (BOOL, HANDLE, _P, DWORD, _P, _P),
    "SetConsoleMode": (BOOL, HANDLE, DWORD),
}
_SECURITY = {
    "ConvertSidToStringSidW": (BOOL, _P, POINTER(LPWSTR)),
    "ConvertStringSecurityDescriptorToSecurityDescriptorW": (BOOL, LPCWSTR, DWORD, POINTER(_P), _P),
    "GetFileSecurityW": (BOOL, LPCWSTR, DWORD, _P, DWORD, POINTER(DWORD)),
    "GetSecurityDescriptorOwner": (BOOL, _P, POINTER(_P), POINTER(BOOL)),
    "GetTokenInformation": (BOOL, HANDLE, ctypes.c_int, _P, DWORD, POINTER(DWORD)),
    "OpenProcessToken": (BOOL, HANDLE, DWORD, POINTER(HANDLE)),
    "SetFileSecurityW": (BOOL, LPCWSTR, DWORD, _P),
}
_LARGEST_DESCRIPTOR = 1 << 17


@cache
def _function(name: str) -> Any:
    function = ctypes.WinDLL("kernel32" if name in _KERNEL else "advapi32", use_last_error=True)[name]
    function.restype, *arguments = (_KERNEL | _SECURITY)[name]
    function.argtypes = arguments
    return function


def call(name: str, *arguments: object) -> int:
    """Raises OSError if it fails."""
    if (result := _function(name)(*arguments)) in (0, None, _INVALID_HANDLE):
        raise ctypes.WinError(ctypes.get_last_error())
    return int(result)


@contextmanager
def closing(handle: int | None) -> Iterator[int | None]:
    try:
        yield handle
    finally:
        call("CloseHandle", handle)


def _spelt(user: c_void_p) -> str:
    call("ConvertSidToStringSidW", user, byref(text := LPWSTR()))
    try:
        return text.value or ""
    finally:
        ctypes.windll.kernel32.LocalFree(text)


def user_of(pid: int) -> str:
    """The SID of a process's user."""
    with closing(call("OpenProcess", _QUERY_PROCESS, False, pid)) as process:
        call("OpenProcessToken", process, _QUERY_TOKEN, byref(token := HANDLE()))
    with closing(token.value):
        call(
            "GetTokenInformation",
            token,
            _TOKEN_USER,
            found := (c_void_p * 32)(),
            ctypes.sizeof(found),
            DWORD(),
        )
    return _spelt(c_void_p(found[0]))


@cache
def own_user() -> str:
    return user_of(os.getpid())


def descriptor_of(path: Path, part: int) -> "ctypes.Array[ctypes.c_char]":
    found = ctypes.create_string_buffer(_LARGEST_DESCRIPTOR)
    call("GetFileSecurityW", str(path), part, found, len(found), DWORD())
    return found


def owner_of(path: Path) -> str:
    descriptor = descriptor_of(path, OWNER)
    call("GetSecurityDescriptorOwner", descriptor, byref(owner := c_void_p()), BOOL())
    return _spelt(owner)


@cache
def for_owner_alone(*, inherited: bool = False) -> c_void_p:
    """A security descriptor that admits only this user, and the system itself, as root is on Linux."""
    entries = "".join(f"(A;{'OICI' * inherited};FA;;;{user})" for user in (own_user(), "SY"))
    made = c_void_p()
    call("ConvertStringSecurityDescriptorToSecurityDescriptorW", f"D:P{entries}", _SDDL_REVISION, made, None)
    return made


class SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", DWORD), ("descriptor", c_void_p), ("inherited", BOOL))

    def __init__(self, descriptor: Any) -> None:
        super().__init__(ctypes.sizeof(self), ctypes.cast(descriptor, c_void_p), False)
