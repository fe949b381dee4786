"""Reads the image of a request. Whatever is wrong with the file ends in a 422.

Pillow reports damaged metadata as warnings, which threads cannot catch safely, and inflates compressed
metadata as it opens a file. No metadata affects the pixels, so Pillow is kept from reading it.
"""

import base64
import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageFile, ImageMode, JpegImagePlugin, PngImagePlugin

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.cua.config import MAX_ASPECT, CuaConfig
from s1rt.runtime.images.resize import Planes

Format = Literal["png", "jpeg"]

_FORMATS: dict[str, Format] = {"data:image/png;base64": "png", "data:image/jpeg;base64": "jpeg"}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY_16_BIT = ("I;16", "I;16B", "I")
"""The modes in which Pillow's versions open a 16-bit greyscale PNG."""
_MAX_PARTS = 1 << 16
"""Chunks of a PNG, or reads of a JPEG. Each costs time in Python; a screenshot has far fewer."""
_MAX_SCANS = 1000
"""A scan of a progressive JPEG can be a few bytes, and costs a sweep of the image. About ten are usual."""
_ONE_PICTURE = re.compile(rb"\xb0\x01\0\x04\0\0\0\x01\0\0\0\x01|\x01\xb0\x04\0\x01\0\0\0\x01\0\0\0")
"""The entry NumberOfImages = 1 in a JPEG's multi-picture index, in either byte order."""


@dataclass(frozen=True)
class Screenshot:
    """An image file whose header has been read, and whose pixels have not."""

    format: Format
    file: bytes
    width: int
    height: int

    @classmethod
    def from_url(cls, url: object) -> "Screenshot":
        header, _, payload = url.partition(",") if isinstance(url, str) else ("", "", "")
        if (format := _FORMATS.get(header)) is None:
            raise _refused(
                "must be a string that starts with data:image/png;base64, or data:image/jpeg;base64,"
            )
        try:
            file = base64.b64decode(payload, validate=True)
        except ValueError as cause:
            raise _refused(f"must be padded base64 without white space ({cause})") from cause
        with _opened(file, format) as image:
            return cls(format, file, *image.size)

    def check_limits(self, config: CuaConfig) -> None:
        short, long = sorted((self.width, self.height))
        size = f"is {self.width}x{self.height}"
        remedy = "Scale it down, or compile the bundle with a higher --max-pixels"
        if short * long > config.max_pixels:
            raise _refused(f"{size}, {short * long} pixels; the limit is {config.max_pixels}. {remedy}")
        if long > config.max_side:
            raise _refused(f"{size}; the limit is {config.max_side} a side. {remedy}")
        if long > MAX_ASPECT * short:
            raise _refused(f"{size}; one side may be at most {MAX_ASPECT} times the other")
        if len(self.file) > config.max_image_bytes:
            raise _refused(f"has {len(self.file)} bytes; the limit is {config.max_image_bytes}. Compress it")

    def decode(self) -> Planes:
        """Decode the RGB planes. Alpha is dropped; orientation and colour profiles are ignored."""
        with _opened(self.file, self.format) as image:
            if image.mode in _GREY_16_BIT:
                # Pillow's conversion clips at 255, which turns a screen white. Keep the high byte, as it
                # does for 16-bit colour.
                return np.stack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
            if ImageMode.getmode(image.mode).typestr not in ("|u1", "|b1"):
                raise _refused(f"has pixels of mode {image.mode}. Save it with 8 bits a channel")
            return np.stack([np.asarray(band) for band in image.convert("RGB").split()])


class _PlainJpeg(JpegImagePlugin.JpegImageFile):
    def getexif(self) -> Image.Exif:
        return Image.Exif()


class _Metered(io.BytesIO):
    reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads += 1
        if self.reads > _MAX_PARTS:
            raise _refused("has too many segments. Save it again without metadata")
        return super().read(size)


@contextlib.contextmanager
def _opened(file: bytes, format: Format) -> Iterator[ImageFile.ImageFile]:
    try:
        with _open_png(file) if format == "png" else _open_jpeg(file) as image:
            yield image
    except (RequestError, MemoryError):
        raise
    except Exception as cause:  # Pillow's parsers raise many kinds, from SyntaxError to struct.error
        raise _refused(f"is not a valid {format.upper()} file ({cause})") from cause


def _open_png(file: bytes) -> ImageFile.ImageFile:
    kept = [_PNG_SIGNATURE]
    for index, (kind, chunk) in enumerate(_png_chunks(file)):
        if index == _MAX_PARTS:
            raise _refused(f"has more than {_MAX_PARTS} chunks. Save it again")
        if kind == b"fdAT" or (kind == b"acTL" and int.from_bytes(chunk[8:12]) > 1):
            raise _refused("is animated. Send one frame")
        if kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            kept.append(chunk)
    return PngImagePlugin.PngImageFile(io.BytesIO(b"".join(kept)))


def _png_chunks(file: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and all the bytes of each chunk: length, type, data, checksum."""
    if not file.startswith(_PNG_SIGNATURE):
        raise ValueError("it lacks the PNG signature")
    start, kind = len(_PNG_SIGNATURE), b""
    while kind != b"IEND":
        end = start + 12 + int.from_bytes(file[start : start + 4])
        if end > len(file):
            raise ValueError("it is cut short")
        chunk, kind = file[start:end], file[start + 4 : start + 8]
        if struct.pack(">I", zlib.crc32(chunk[4:-4])) != chunk[-4:]:
            raise ValueError(f"the chunk at byte {start} fails its checksum")
        yield kind, chunk
        start = end


def _open_jpeg(file: bytes) -> ImageFile.ImageFile:
    if file.count(b"\xff\xda") > _MAX_SCANS:
        raise _refused(f"has more than {_MAX_SCANS} scans. Save it as a baseline JPEG")
    image = _PlainJpeg(_Metered(file))
    # An Ultra HDR file lists its gain map as a second picture, which Pillow does not count as a frame.
    if "mp" in image.info and not _ONE_PICTURE.search(image.info["mp"]) and b' hdrgm:Version="' not in file:
        raise _refused("holds several pictures. Send one frame")
    return image


def _refused(reason: str) -> RequestError:
    return RequestError(422, f"state.image {reason}.")
