"""Bitmaps of the slots that a batch touches, in 64-bit words."""

from fastlogit._jit.bits import count_ones, count_trailing_zeros
from fastlogit._jit.decorators import inline, subroutine
from fastlogit._jit.intrinsics import Pointer, is_not_null

CHUNK_WORDS = 16  # one thread owns these consecutive words, and so their slots' cache lines
LIST_PADDING = 4  # listing may write this many elements past the last slot


@inline
def mark_slot(marks: Pointer, slot: int) -> None:
    marks[slot >> 6] |= 1 << (slot & 63)


@inline
def unmark_slot(marks: Pointer, slot: int) -> None:
    marks[slot >> 6] &= ~(1 << (slot & 63))


@inline
def append_if_unmarked(marks: Pointer, slot: int, slots: Pointer, count: int) -> int:
    """Marks the slot, and returns the new `count`."""
    is_marked = (marks[slot >> 6] >> (slot & 63)) & 1
    mark_slot(marks, slot)
    slots[count] = slot
    return count + 1 - is_marked


@subroutine
def mark_nonzeros(values: Pointer, count: int, marks: Pointer) -> None:
    for index in range(count >> 6):
        word = 0
        for bit in range(64):
            word |= 1 << bit if values[64 * index + bit] != 0 else 0
        marks[index] = word
    for slot in range(count & ~63, count):
        mark_slot(marks, slot)


@subroutine
def take_owned_slots(
    marks: Pointer, word_count: int, owner: int, owner_count: int, merged: Pointer, slots: Pointer
) -> int:
    """List the owner's marked slots in order, and move their marks to `merged`, if not null."""
    count = 0
    for first in range(owner * CHUNK_WORDS, word_count, owner_count * CHUNK_WORDS):
        for index in range(first, min(first + CHUNK_WORDS, word_count)):
            word = marks[index]
            marks[index] = 0
            if is_not_null(merged):
                merged[index] |= word
            stop = count + count_ones(word)
            while True:  # several bits at a time, as a branch for each would be mispredicted
                for k in range(LIST_PADDING):
                    slots[count + k] = 64 * index + count_trailing_zeros(word)
                    word &= word - 1
                count += LIST_PADDING
                if not word:
                    break
            count = stop
    return count
