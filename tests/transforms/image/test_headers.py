"""Samples mean what the file's header says, and metadata that is not used never stops an image."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, features

import jax_pretrain_data as jpd
from tests.image_support import decode, encoded, picture, psnr

IMAGE = picture()
LEVELS = np.array([[0, 0.25, 0.5, 1]])  # of brightness
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 9\n"


def assert_levels(data, expected, tolerance=1):
    expected = np.atleast_3d(expected) * 255
    assert np.abs(decode(data, size=expected.shape[:2]) - expected).max() <= tolerance


def tiff(strips, bits, photometry, order="<", more=None):
    """One row of four pixels. Several strips are separate planes."""
    offsets = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {256: [4], 257: [1], 258: [bits], 259: [1], 262: [photometry], 273: offsets[:-1], 278: [1]}
    tags |= {277: [len(strips)], 279: list(map(len, strips)), 284: [1 if len(strips) == 1 else 2]}
    body, entries = b"".join(strips), b""
    for tag, values in sorted((tags | (more or {})).items()):
        kind, stored = (
            (2, values) if isinstance(values, bytes) else (3, np.array(values, f"{order}u2").tobytes())
        )
        if len(stored) > 4:
            stored, body = struct.pack(f"{order}I", 8 + len(body)), body + stored
        entries += struct.pack(f"{order}HHI4s", tag, kind, len(values), stored)
    header = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries) // 12) + entries + bytes(4)


def stored(levels, bits, order="<"):
    values = np.round(levels.ravel() * (2**bits - 1)).astype(int)
    if bits == 16:
        return values.astype(f"{order}u2").tobytes()
    return int("".join(f"{value:0{bits}b}" for value in values), 2).to_bytes(len(values) * bits // 8)


@pytest.mark.parametrize(("bits", "order"), [(8, "<"), (8, ">"), (12, "<"), (16, "<"), (16, ">")])
@pytest.mark.parametrize("photometry", [0, 1])
@pytest.mark.parametrize("layout", ["plain", "deflated", "one plane"])
def test_grey_tiffs(bits, order, photometry, layout):
    strip = stored(LEVELS if photometry else 1 - LEVELS, bits, order)
    if layout == "deflated":
        strip = zlib.compress(strip)
    more = {"plain": {}, "deflated": {259: [8]}, "one plane": {284: [2]}}[layout]
    assert_levels(tiff([strip], bits, photometry, order, more), LEVELS)


def test_a_pillow_image_keeps_its_files_meaning():
    assert_levels(Image.open(io.BytesIO(tiff([stored(1 - LEVELS, 16)], 16, 0))), LEVELS)
    assert_levels(Image.open(io.BytesIO(b"P2 4 1 1000 0 250 500 1000\n")), LEVELS)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("order", "<>")
def test_tiffs_in_separate_planes(bits, order):
    planes = [LEVELS, 1 - LEVELS, LEVELS / 2]
    assert_levels(tiff([stored(plane, bits, order) for plane in planes], bits, 2, order), np.dstack(planes))


def test_grey_that_is_multiplied_by_its_alpha():
    pairs = np.dstack([LEVELS * 0.8, np.full((1, 4), 0.8)])
    assert_levels(
        tiff([stored(pairs, 8)], 8, 1, more={277: [2], 338: [1]}), LEVELS * 0.8 + 0.2, tolerance=1.5
    )


@pytest.mark.parametrize("maximum", [4, 100, 256, 1000, 4095, 65535])
@pytest.mark.parametrize("channels", [1, 3])
def test_netpbm_is_scaled_by_its_maximum(maximum, channels):
    values = np.round(LEVELS * maximum).astype(">u2" if maximum > 255 else "u1").repeat(channels)
    magic = 2 if channels == 1 else 3
    assert_levels(b"P%d 4 1 %d\n" % (magic + 3, maximum) + values.tobytes(), LEVELS)
    assert_levels(f"P{magic} 4 1 {maximum} {' '.join(map(str, values))}\n".encode(), LEVELS)


@pytest.mark.parametrize("name", ["grey_9.jp2", "grey_12.jp2", "rgb_4.j2k", "rgb_12_lossy.j2k", "rgb_16.jp2"])
def test_white_is_white_in_jpeg_2000_of_any_depth(name):
    """OpenJPEG wrote these: `LEVELS` in blocks of 8 x 8, and mirrored in the green channel."""
    levels = np.kron(np.round(LEVELS * 15) / 15 if "_4" in name else LEVELS, np.ones((8, 8)))
    expected = np.dstack([levels, levels[:, ::-1], levels]) if "rgb" in name else levels
    assert_levels((Path(__file__).parents[2] / "data/jpeg2000" / name).read_bytes(), expected, tolerance=2)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (tiff([bytes(4)], 8, 1, more={339: [2]}), "signed 8-bit samples"),
        (tiff([bytes(8)], 16, 1, more={339: [2]}), "has signed 16-bit samples"),
        (tiff([bytes(8)], 16, 0, ">", more={339: [2]}), "has signed 16-bit samples"),
        (tiff([bytes(16)], 32, 1), "unsigned 32-bit samples"),
        (tiff([bytes(8)], 16, 1, more={339: [3]}), "floating-point 16-bit samples"),
        (tiff([bytes(5)], 10, 1), "unsigned 10-bit samples"),
        (tiff([bytes(16)], 16, 1, more={277: [2], 338: [2]}), "16-bit samples, 2 a pixel, of grey"),
        (tiff([zlib.compress(bytes(4))] * 2, 8, 1, more={259: [8], 338: [1]}), "in separate planes"),
        (b"MM\0+\0\x08\0\0", "big-endian BigTIFF"),
        (b"Pf 1 1 -1.0\n\0\0\0\0", "floating-point 32-bit"),
        (encoded(IMAGE).replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "JPEG has 12-bit samples"),
        (LFS_POINTER, "Git LFS"),
    ],
)
def test_what_is_not_read_gives_the_true_reason(data, reason):
    with pytest.raises(jpd.DataError, match=reason):
        decode(data, size=4)


def test_an_image_file_that_was_not_fetched_is_never_masked(tmp_path):
    (path := tmp_path / "a.png").write_bytes(LFS_POINTER)
    sources, transforms = {"a": [{"image": {"path": path}}]}, [jpd.transforms.DecodeImage(size=4)]
    with pytest.raises(jpd.DataError, match="a.png: this is a Git LFS pointer"):
        jpd.Loader(sources=sources, transforms=transforms, batch_size=1, bad_records="mask").batch(0)


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize(("bits", "channels"), [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_pngs_transparent_colour_is_white(bits, channels):
    levels = np.array([[0, 1 / 3, 2 / 3, 1 / 3]])
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBxxx", 4, 1, bits, channels - 1))
    data += chunk(b"tRNS", struct.pack(">H", (2**bits - 1) // 3) * channels)
    data += chunk(b"IDAT", zlib.compress(b"\0" + stored(levels.repeat(channels), bits, ">")))
    assert_levels(data + chunk(b"IEND", b""), np.array([[0, 1, 2 / 3, 1]]))


def png_with(extra, place=33):
    """By default straight after the header. With -12, just before the end."""
    data = encoded(IMAGE, "PNG")
    return data[:place] + extra + data[place:]


LARGE = zlib.compress(b" " * 3_000_000)


@pytest.mark.parametrize("place", [33, -12])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCP", b"name\0\0" + LARGE),
        chunk(b"zTXt", b"Comment\0\0" + LARGE),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
        chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(1_000_000))) * 70,
        chunk(b"tEXt", b"Comment\0text")[:-4] + b"oops",
        chunk(b"tEXt", b"interlace\0no") + chunk(b"tEXt", b"transparency\0none"),
        chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hex"),
        chunk(b"eXIf", b"not EXIF data"),
        chunk(b"pHYs", b"") + chunk(b"gAMA", b"") + chunk(b"tRNS", b""),
    ],
)
def test_no_metadata_stops_a_png(extra, place):
    assert (decode(png_with(extra, place), size=(48, 64)) == np.array(IMAGE)).all()


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return exif


XMP = b'<x tiff:Orientation="6"/>'
EXIF_IN_HEX = b"\nexif\n99\n" + turned().tobytes().hex().encode()


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + zlib.compress(b" " * 3_000_000 + XMP)),
        chunk(b"tEXt", b"Raw profile type exif\0" + EXIF_IN_HEX),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(EXIF_IN_HEX + b"00" * 1_000_000)),
        chunk(b"iCCP", b"name\0\0" + LARGE) + chunk(b"eXIf", turned().tobytes()[6:]),
    ],
)
def test_a_pngs_orientation_is_found_wherever_it_is_kept(extra):
    assert (decode(png_with(extra, -12), size=(64, 48)) == np.rot90(IMAGE, -1)).all()


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "TIFF", "AVIF"])
def test_large_metadata_changes_no_pixel(format):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("This Pillow does not read AVIF")
    data = encoded(IMAGE, format, icc_profile=bytes(3_000_000), exif=turned())
    assert (decode(data, size=(64, 48)) == decode(encoded(IMAGE, format, exif=turned()), size=(64, 48))).all()
    assert psnr(decode(data, size=(64, 48)), np.rot90(IMAGE, -1)) > 25


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF"])
def test_damaged_exif_data_means_upright(format):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("This Pillow does not read AVIF")
    (exif := Image.Exif())[0x010F] = "maker"
    data = encoded(IMAGE, format, exif=exif)
    assert data.count(b"MM\0*") == 1
    assert (decode(data.replace(b"MM\0*", b"oops"), size=20) == decode(data, size=20)).all()


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(("marker", "body"), [(0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\4\4")])
def test_a_cut_segment_does_not_stop_a_jpeg(mode, marker, body):
    data = encoded(IMAGE.convert(mode))
    odd = data[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + data[2:]
    assert psnr(decode(odd, size=(48, 64)), decode(data, size=(48, 64))) > 50


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("more", [{34665: [9999]}, {40965: [8]}, {282: b"72\0", 283: b"72\0", 296: [3]}])
def test_odd_tags_do_not_stop_a_tiff(more):
    assert_levels(tiff([stored(LEVELS, 8)], 8, 1, more=more), LEVELS)


def test_a_compressed_tiff_is_turned_once():
    data = encoded(IMAGE, "TIFF", exif=turned(), compression="tiff_lzw")
    assert (decode(data, size=(64, 48)) == ImageOps.exif_transpose(Image.open(io.BytesIO(data)))).all()
