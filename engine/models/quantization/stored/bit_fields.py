"""Takes small integers out of the words that they are packed in."""

import torch
from torch import Tensor
from torch.nn import functional

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where each of eight consecutive outputs lies in their word


def words_for(count: int, bits: int) -> int:
    """Returns how many int32 words hold so many fields."""
    return -(-count * bits // 32)


def columns_as_rows(words: Tensor, start: int, stop: int) -> Tensor:
    """Returns some columns, transposed. Copying them out first is three times as fast as striding through the file."""
    return words[:, start:stop].contiguous().T.contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` fields of each row, as uint8. They run from the lowest bit on, also across words."""
    data = words.contiguous().as_strided((words.numel(),), (1,)).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs = data.to(torch.int16)
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[:, :count]
    # Eight fields fill `bits` bytes, which fit an int64.
    data = functional.pad(data, (0, -data.shape[1] % bits)).view(len(data), -1, bits)
    eights = functional.pad(data, (0, 8 - bits)).view(torch.int64)
    fields = (eights >> torch.arange(8) * bits).to(torch.uint8) & ((1 << bits) - 1)
    return fields.flatten(1)[:, :count]


def unpack_awq(words: Tensor, start: int, stop: int) -> Tensor:
    """Returns a row of uint8 for each output from `start` to `stop`, given words with eight outputs to a column."""
    own = columns_as_rows(words, start // 8, -(-stop // 8))
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32)
    fields = (own[:, None] >> shifts[:, None]).to(torch.uint8).bitwise_and_(15)
    return fields.flatten(0, 1)[start % 8 :][: stop - start]


def plus_one(words: Tensor, bits: int, count: int) -> Tensor:
    """Like `unpack`, for the zero points of GPTQ's first format, which are stored less one.

    GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. Adding to whole words undoes that.
    """
    if 32 % bits:
        return (unpack(words, bits, count) + 1) & ((1 << bits) - 1)
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return unpack((words.long() + ones).int(), bits, count)
