"""Finds records and tokens through pages of lengths (`corpus/length_index.py`).

A page holds the int32 lengths of consecutive records of one file. A search first lists the pages that it
needs, from tables in memory. Once those have been read into a buffer, it verifies and walks them.
"""

import math

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel
from jax_pretrain_data._src.core.counting import last_at_most
from jax_pretrain_data._src.core.ranges import copy

# The rows of the table of files, whose last column holds only the totals of the first two. A file has PAGE
# records a page. STARTS is the address of its pages' running total of tokens, and CHECKSUMS that of their
# checksums. Its lengths lie at OFFSET in storage, or if they are held in memory, at ADDRESS.
FIRST_RECORD, FIRST_TOKEN, OFFSET, ADDRESS, PAGE, STARTS, CHECKSUMS = range(7)
FILE_ROWS = 7
# A table of pages has the first four of those rows, then these. BYTES is 0 for a page that is held; any other
# is read to BUFFERED in the buffer. In a search for tokens, _WANTED of them are wanted from the token _FROM.
FILE, BYTES, BUFFERED, RECORDS, _TOKENS, _CHECKSUM, _FROM, _WANTED = range(4, 12)
_PAGE_ROWS = 12

UNDAMAGED = -1
_SKIPPED_AT_ONCE = 32


@kernel
def _checksum(lengths: np.ndarray, first: int) -> tuple[int, np.uint32]:
    """The total of a page's lengths from its place `first`, and a sum of hashes of them and their places."""
    total, checksum = 0, np.uint32(0)
    for i in range(len(lengths)):
        placed = np.uint32(lengths[i] + np.uint32(first + i) * np.uint32(0x9E3779B1))
        mixed = np.uint32(placed * np.uint32(0x85EBCA6B))
        mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0xC2B2AE35))
        total, checksum = total + lengths[i], np.uint32(checksum + mixed)
    return total, checksum


@kernel
def add_to_pages(
    lengths: np.ndarray, first: int, page: int, totals: np.ndarray, checksums: np.ndarray
) -> None:
    """Adds the lengths of a file's records, from number `first`, to their pages' totals and checksums."""
    done = 0
    while done < len(lengths):
        number, place = divmod(first + done, page)
        total, checksum = _checksum(lengths[done : done + page - place], place)
        totals[number] += total
        checksums[number] += checksum
        done += page - place


@kernel
def add_to_histogram(lengths: np.ndarray, counts: np.ndarray) -> None:
    """Counts the lengths in bins that end at 0, 1, 2, 4, 8 and so on."""
    for length in lengths:
        counts[1 + math.frexp(np.float64(length - 1))[1] if length > 0 else 0] += 1


@inline_kernel
def _page_starts(files: np.ndarray, file: int) -> np.ndarray:
    records, size = files[FIRST_RECORD, file + 1] - files[FIRST_RECORD, file], files[PAGE, file]
    return array_at(files[STARTS, file], (records + size - 1) // size + 1, np.int64)


@kernel
def _list_page(files: np.ndarray, file: int, page: int, pages: np.ndarray, at: int) -> None:
    own, listed, starts = files[:, file], pages[:, at], _page_starts(files, file)
    skipped, before = page * own[PAGE], starts[page]
    first_record = own[FIRST_RECORD] + skipped
    records = min(own[PAGE], files[FIRST_RECORD, file + 1] - first_record)
    listed[FILE], listed[FIRST_RECORD], listed[RECORDS] = file, first_record, records
    listed[FIRST_TOKEN], listed[_TOKENS] = own[FIRST_TOKEN] + before - starts[0], starts[page + 1] - before
    listed[OFFSET] = own[OFFSET] + 4 * skipped
    if own[ADDRESS]:
        listed[ADDRESS], listed[BYTES] = own[ADDRESS] + 4 * skipped, 0
    else:
        listed[ADDRESS], listed[BYTES] = 0, 4 * records
        listed[_CHECKSUM] = array_at(own[CHECKSUMS], page + 1, np.uint32)[page]


@brief_kernel
def pages_of_records(files: np.ndarray, records: np.ndarray) -> np.ndarray:
    pages = np.empty((_PAGE_ROWS, len(records)), np.int64)
    for i in range(len(records)):
        if not 0 <= records[i] < files[FIRST_RECORD, -1]:
            raise IndexError("There is no such record.")
        file = last_at_most(files[FIRST_RECORD], records[i])
        _list_page(files, file, (records[i] - files[FIRST_RECORD, file]) // files[PAGE, file], pages, i)
    return pages


@brief_kernel
def pages_from(files: np.ndarray, record: int, stop: int, most: int) -> np.ndarray:
    """The pages of the records from `record` to `stop`, or the first `most` of them."""
    firsts, count = np.empty(min(most, stop - record), np.int64), 0
    while record < stop and count < most:
        file = last_at_most(files[FIRST_RECORD], record)
        to_page_end = files[PAGE, file] - (record - files[FIRST_RECORD, file]) % files[PAGE, file]
        firsts[count], count = record, count + 1
        record = min(record + to_page_end, files[FIRST_RECORD, file + 1])
    return pages_of_records(files, firsts[:count])


@brief_kernel
def pages_of_runs(files: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pages of runs of tokens, and the bounds of each run's.

    A run is its first token, its count, and a start and stop: at the stop it goes round to the start.
    """
    capacity, bounds = 2 * len(runs), np.zeros(len(runs) + 1, np.int64)
    first_tokens = files[FIRST_TOKEN]
    while True:
        pages, used = np.empty((_PAGE_ROWS, capacity + 1), np.int64), 0
        for run in range(len(runs)):
            token, left, start, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
            while left:
                file, at = last_at_most(first_tokens, token), min(used, capacity)
                starts = _page_starts(files, file)
                page = last_at_most(starts, token - files[FIRST_TOKEN, file] + starts[0])
                _list_page(files, file, page, pages, at)
                wanted = min(left, stop - token, pages[FIRST_TOKEN, at] + pages[_TOKENS, at] - token)
                pages[_FROM, at], pages[_WANTED, at] = token, wanted
                used += 1
                left -= wanted
                token = start if token + wanted == stop else token + wanted
            bounds[run + 1] = used
        if used <= capacity:
            return pages[:, :used].copy(), bounds
        capacity = used


@inline_kernel
def _lengths(pages: np.ndarray, i: int, buffer: np.ndarray) -> np.ndarray:
    address = pages[ADDRESS, i] or np.int64(buffer.ctypes.data) + pages[BUFFERED, i]
    return array_at(address, pages[RECORDS, i], np.int32)


@kernel
def first_damaged(pages: np.ndarray, buffer: np.ndarray) -> int:
    """The first of the pages in `buffer` that differs from what was indexed, or UNDAMAGED."""
    verified = -1
    for i in range(pages.shape[1]):
        if pages[BYTES, i] and pages[FIRST_RECORD, i] != verified:
            total, checksum = _checksum(_lengths(pages, i, buffer), 0)
            if total != pages[_TOKENS, i] or checksum != pages[_CHECKSUM, i]:
                return i
            verified = pages[FIRST_RECORD, i]
    return UNDAMAGED


@kernel
def join_pages(pages: np.ndarray, buffer: np.ndarray) -> np.ndarray:
    """The pages' lengths end to end, as int64."""
    joined, at = np.empty(_total(pages[RECORDS]), np.int64), 0
    for i in range(pages.shape[1]):
        copy(_lengths(pages, i, buffer), joined[at : at + pages[RECORDS, i]])
        at += pages[RECORDS, i]
    return joined


@inline_kernel
def _total(lengths: np.ndarray) -> int:
    total = 0
    for i in range(len(lengths)):
        total += lengths[i]
    return total


@brief_kernel
def find_records(pages: np.ndarray, buffer: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each record's first token and length, given its page."""
    firsts, sizes = np.empty(len(records), np.int64), np.empty(len(records), np.int64)
    for i in range(len(records)):
        lengths = _lengths(pages, i, buffer)
        place = records[i] - pages[FIRST_RECORD, i]
        firsts[i], sizes[i] = pages[FIRST_TOKEN, i] + _total(lengths[:place]), lengths[place]
    return firsts, sizes


@inline_kernel
def _record_at(lengths: np.ndarray, token: int) -> tuple[int, int]:
    """The place in a page of the record that holds its token `token`, and the token's place in that."""
    place = 0
    while place + _SKIPPED_AT_ONCE < len(lengths):
        skipped = _total(lengths[place : place + _SKIPPED_AT_ONCE])
        if skipped > token:
            break
        place += _SKIPPED_AT_ONCE
        token -= skipped
    while place + 1 < len(lengths) and lengths[place] <= token:
        token -= lengths[place]
        place += 1
    return place, token


@brief_kernel
def cut_pages(
    pages: np.ndarray, buffer: np.ndarray, run_bounds: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The bounds of each run's pieces; and the fields of `Pieces`, then their segments' lengths."""
    capacity, before = 8 * pages.shape[1], np.zeros(pages.shape[1] + 1, np.int64)
    while True:
        table, used = np.empty((5, capacity + 1), np.int64), 0
        for i in range(pages.shape[1]):
            lengths = _lengths(pages, i, buffer)
            token, left = pages[_FROM, i], pages[_WANTED, i]
            place, start = _record_at(lengths, token - pages[FIRST_TOKEN, i])
            while left and place < len(lengths):
                rest = lengths[place] - start
                if rest > 0:
                    length, at = min(left, rest), min(used, capacity)
                    table[0, at], table[1, at] = pages[FIRST_RECORD, i] + place, start
                    table[2, at], table[3, at], table[4, at] = min(length + 1, rest), token, length
                    used, token, left = used + 1, token + length, left - length
                place, start = place + 1, 0
            before[i + 1] = used
        if used <= capacity:
            fields = table[0][:used], table[1][:used], table[2][:used], table[3][:used], table[4][:used]
            return before[run_bounds], fields
        capacity = used
