"""A picture's file: from bytes, a path or a data: URL to its size and its pixels. Pillow decodes it."""

import base64
import hashlib
import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

import numpy as np

from hipfire_cli.errors import PictureError
from hipfire_cli.text.prompt_file import MAX_BYTES

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"\s*data:[^,]{0,256}?(;base64)?,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_REMEMBERED = 4096
_DECODING = threading.Lock()  # One at a time bounds the memory, and warnings' filters are the process's.
_sizes: dict[bytes, tuple[int, int]] = {}  # Agents send every picture again in each turn.


@dataclass(frozen=True)
class Picture:
    """A file that is known to decode. Its size is as it is shown, after any rotation."""

    data: bytes = field(repr=False, compare=False)
    digest: bytes
    height: int
    width: int

    def image(self) -> "Image":
        """Its first frame, upright and in RGB, with whatever is transparent laid on white."""
        from PIL import Image

        with _decoded(self.data, "The picture") as image:
            shown = image
            if shown.mode.startswith("I"):  # 16 bits, which Pillow would clip
                grey = np.asarray(shown, np.int32)
                grey = np.where(grey == shown.info.get("transparency"), 255, (grey + 128) // 257)
                shown = Image.fromarray(grey.astype(np.uint8))
            if not shown.has_transparency_data:
                return shown.convert("RGB")
            ground, shown = Image.new("RGB", shown.size, "white"), shown.convert("RGBA")
            ground.paste(shown, mask=shown)
            return ground


def holds_data(source: object) -> bool:
    """Whether it is a picture's bytes, path or data: URL, and no reference to something elsewhere."""
    return isinstance(source, bytes | Path) or (isinstance(source, str) and bool(_DATA_URL.match(source)))


def read_picture(source: object, where: str) -> Picture:
    """Raises PictureError. A text is never a path, so that no client can make a server read a file."""
    data = _bytes_of(source, where)
    if len(data) > MAX_BYTES:
        raise PictureError(f"{where} is over the limit of {MAX_BYTES >> 20} MiB")
    digest = hashlib.sha256(data).digest()
    if not (size := _sizes.get(digest)):
        with _decoded(data, where) as image:
            if len(_sizes) >= _REMEMBERED:
                _sizes.clear()
            size = _sizes[digest] = image.height, image.width
    return Picture(data, digest, *size)


def _bytes_of(source: object, where: str) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except OSError as error:
            raise PictureError(f"{source} cannot be read: {error.strerror}") from None
    if not (start := _DATA_URL.match(source) if isinstance(source, str) else None):
        raise PictureError(
            f"{where} must hold the picture itself, as base64 or a data: URL. Nothing is fetched or stored"
        )
    data = unquote_to_bytes(start.string[start.end() :].encode(errors="replace"))
    try:
        compact = data.translate(_URL_SAFE, b" \t\r\n=")
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), validate=True) if start[1] else data
    except ValueError:
        raise PictureError(f"{where} is not valid base64") from None


@contextmanager
def _decoded(data: bytes, where: str) -> Iterator["Image"]:
    from PIL import Image, ImageOps, UnidentifiedImageError

    with _DECODING, warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.height * image.width > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
        except Image.DecompressionBombError:
            raise PictureError(f"{where} has over {MAX_PIXELS:,} pixels, which is the limit") from None
        except UnidentifiedImageError:
            raise PictureError(f"{where} is not a PNG, JPEG, WebP, GIF or BMP picture") from None
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise PictureError(f"{where} is damaged or cut short ({error!s:.100})") from None
        yield image
