import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.cua.screenshot import Screenshot
from tests.support.cua_cases import planner_for

pytestmark = pytest.mark.filterwarnings("error")

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))
AFTER_HEADER = 33


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def decoded(file, format, max_pixels=None):
    screenshot = Screenshot.from_url(f"data:image/{format};base64,{base64.b64encode(file).decode()}")
    screenshot.check_limits(planner_for("multimodal", max_pixels).config)
    return screenshot.decode()


def refusal(file, format):
    with pytest.raises(RequestError) as caught:
        decoded(file, format)
    assert caught.value.status == 422
    return caught.value.detail


PNG, JPEG = saved(NOISE, "png"), saved(NOISE, "jpeg")


def test_the_declared_size_is_refused_before_any_pixel_is_read():
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    assert "60000x60000" in refusal(PNG[:8] + header + PNG[AFTER_HEADER:], "png")
    size = JPEG.index(b"\xff\xc0") + 5
    assert "60000x60000" in refusal(
        JPEG[:size] + struct.pack(">HH", 60_000, 60_000) + JPEG[size + 4 :], "jpeg"
    )


@pytest.mark.parametrize(("width", "height"), [(1024, 1024), (2048, 512), (1, 200)])
def test_images_at_the_limits_are_accepted(width, height):
    assert decoded(saved(Image.new("L", (width, height)), "png"), "png").shape == (3, height, width)


def test_full_hd_needs_a_raised_limit_and_the_refusal_says_so():
    file = saved(Image.new("L", (1920, 1080)), "png")
    assert "--max-pixels" in refusal(file, "png")
    assert decoded(file, "png", 1920 * 1080).shape == (3, 1080, 1920)


def test_a_valid_file_over_the_byte_limit_is_refused():
    assert "bytes" in refusal(PNG + bytes(4 << 20), "png")


@pytest.mark.parametrize(("file", "format"), [(PNG, "png"), (JPEG, "jpeg")], ids=["png", "jpeg"])
def test_a_truncated_file_is_refused(file, format):
    for length in range(0, len(file) - 4, 13):
        assert "not a valid" in refusal(file[:length], format)


@pytest.mark.parametrize(
    "metadata",
    [
        chunk(b"acTL", bytes(8)),
        chunk(b"eXIf", b"II*\0\xff\xff"),
        chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(2 << 20))),
    ],
    ids=["no frames", "damaged EXIF", "large profile"],
)
def test_png_metadata_is_not_read(metadata):
    assert np.array_equal(
        decoded(PNG[:AFTER_HEADER] + metadata + PNG[AFTER_HEADER:], "png"), decoded(PNG, "png")
    )


def test_damaged_exif_in_a_jpeg_is_not_read():
    file = saved(NOISE, "jpeg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0\x01")
    with pytest.warns(UserWarning, match="EXIF"):
        Image.open(io.BytesIO(file))
    assert np.array_equal(decoded(file, "jpeg"), decoded(JPEG, "jpeg"))


def test_a_palettes_alpha_is_dropped():
    palette = NOISE.quantize(8)
    file = saved(palette, "png", transparency=bytes(range(8)))
    assert np.array_equal(decoded(file, "png").transpose(1, 2, 0), palette.convert("RGB"))


def test_a_jpeg_of_several_pictures_is_refused():
    assert "several pictures" in refusal(saved(NOISE, "mpo", save_all=True, append_images=[NOISE]), "jpeg")


def test_a_progressive_jpeg_may_not_have_endless_scans():
    file = saved(NOISE, "jpeg", progressive=True)
    assert decoded(file, "jpeg").shape == (3, 24, 40)
    assert "scans" in refusal(file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 1000 + file[-2:], "jpeg")


def test_a_file_may_not_have_endless_parts():
    assert "chunks" in refusal(PNG[:AFTER_HEADER] + chunk(b"IDAT", b"") * 70_000 + PNG[AFTER_HEADER:], "png")
    assert "segments" in refusal(JPEG[:2] + b"\xff\xe1\0\x09Exif\0\0x" * 70_000 + JPEG[2:], "jpeg")


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_damage_gives_pixels_or_a_422_and_never_a_warning(format):
    random, refused = np.random.default_rng(0), 0

    def damaged(content):
        content = np.frombuffer(content, np.uint8).copy()
        content[random.integers(len(content), size=random.integers(3))] = random.integers(256)
        return content.tobytes()

    for _ in range(500):
        if format == "png":  # with right checksums, so that the damage reaches Pillow
            header, data = chunk(b"IHDR", damaged(PNG[16:29])), chunk(b"IDAT", damaged(PNG[41:-16]))
            file = PNG[:8] + header + data + PNG[-12:]
        else:
            file = damaged(JPEG[:200]) + damaged(JPEG[200:])
        try:
            assert decoded(file, format).dtype == np.uint8
        except RequestError as error:
            assert error.status == 422
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_every_kind_of_16_bit_png_reads_as_its_8_bit_twin(colour_type, channels):
    grey = np.asarray(NOISE)[:, :, 0]
    deep = (grey.astype(np.uint16) * 257).repeat(channels, axis=1).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *NOISE.size, 16, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in deep)))
    assert np.array_equal(decoded(PNG[:8] + header + pixels + chunk(b"IEND", b""), "png"), [grey] * 3)
