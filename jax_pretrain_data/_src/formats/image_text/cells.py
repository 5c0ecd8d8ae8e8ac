"""Splits a TSV line into its key and its content, whether or not a spreadsheet has put quotes around them."""

import codecs
import re

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted

# A row's bytes run up to the next row, so they include blank lines and the byte-order marks of joined files.
_AFTER_BASE64 = b'" \r\n' + codecs.BOM_UTF8
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


def _key(line: bytes, content: str) -> tuple[bytes, int]:
    """The first cell as it is written, and where the second starts."""
    tab = line.find(b"\t")
    if tab < 0:
        raise BadContent(
            f"the line {quoted(line[:60].strip())} has no tab. Write a key, a tab and {content}."
        )
    return line[:tab].strip().removeprefix(codecs.BOM_UTF8).strip(), tab + 1


def image_cells(line: bytes) -> tuple[bytes, bytes]:
    """The key and the image file. Further columns are ignored."""
    key, start = _key(line, "the image in base64")
    end = len(line) if (tab := line.find(b"\t", start)) < 0 else tab
    while start < end and line[end - 1] in _AFTER_BASE64:
        end -= 1
    while start < end and line[start] in b' "':
        start += 1
    try:
        image = import_extra("pybase64", "image").b64decode(memoryview(line)[start:end], validate=True)
    except ValueError as error:
        raise BadContent(
            f"the second column, which starts {quoted(line[start : min(start + 20, end)])}, is not valid "
            f"base64 ({error}). It must hold an image file, and the TSV no header."
        ) from None
    return key.strip(b'"'), image


def text_cells(line: bytes, *, is_json: bool) -> tuple[bytes, str]:
    """The key and the text.

    >>> text_cells(b'7\\t"a ""big"" cat"\\r\\n', is_json=False), text_cells(b'7\\t"Cats"\\n', is_json=False)
    ((b'7', 'a "big" cat'), (b'7', '"Cats"'))
    """
    key, start = _key(line, "the text")
    try:
        text, _, further = str(memoryview(line)[start:], "utf-8").rstrip(" \t\r\n\ufeff").partition("\t")
    except UnicodeDecodeError:
        raise BadContent("the line is not valid UTF-8. Save the file as UTF-8.") from None
    if further and not is_json:
        raise BadContent("the line has more than two columns. Replace the tabs in its caption with spaces.")
    text = text.strip()
    # Quotes around a whole caption may be its own, unless something else shows that the writer adds them.
    if (inner := _QUOTED.fullmatch(text)) and (is_json or '""' in inner[1] or key.startswith(b'"')):
        text = inner[1].replace('""', '"').strip()
    return key.strip(b'"'), text
