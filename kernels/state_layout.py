"""How many floats the recurrent ops keep for a request. It imports no torch, so that a plan can size them.

A recurrence cannot be run backwards, and yet a step's last tokens may be voided, as rejected drafts are. So the stored
state stops short of those *pending* tokens, and their inputs are kept beside it. The next step replays those that hold.
"""

from dataclasses import dataclass

WIDTH_MULTIPLE = 16  # of the floats in a row of a state, and in a page


def padded_width(width: int) -> int:
    return -(-width // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


@dataclass(frozen=True, kw_only=True)
class ConvolutionShape:
    """The sizes of a causal convolution. It keeps its latest inputs."""

    channels: int
    taps: int

    def state_floats(self, max_pending: int) -> int:
        return (self.taps - 1 + max_pending) * padded_width(self.channels)


@dataclass(frozen=True, kw_only=True)
class ScanShape:
    """The sizes of a scan. Each head's state is a [key size, head size] matrix, and a group of heads shares a key."""

    heads: int
    head_size: int
    groups: int
    key_size: int

    @property
    def value_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.groups * self.key_size

    @property
    def matrix_floats(self) -> int:
        return self.key_size * padded_width(self.value_width)

    @property
    def token_floats(self) -> int:
        """The room for one pending token's key, value, step size and strength."""
        return padded_width(self.key_width) + padded_width(self.value_width) + 2 * padded_width(self.heads)

    def state_floats(self, max_pending: int) -> int:
        return self.matrix_floats + max_pending * self.token_floats
