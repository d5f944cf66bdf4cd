"""Each running request's sampling settings, and the static buffers that say what a step draws."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.engine.protocol import Sampling
from tune.engine.worker.upload import ALIGNMENT, Upload
from tune.kernels import noise
from tune.kernels.device import Device
from tune.kernels.interface import SamplingBatch

# A prompt is scored at least this many rows at a time, since each pass reads the whole head.
_MIN_ROWS = 64
_SETTINGS = np.dtype(
    [("temperature", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("stream", "u8"), ("logprobs", "i4")]
)


class SamplingBuffers:
    def __init__(self, upload: Upload, device: Device, max_requests: int, max_draws: int) -> None:
        self.count = 0
        self.rows = self.positions = np.zeros(0, np.int32)  # of each draw
        self.capacity = capacity = max(max_draws, _MIN_ROWS)
        self.prompt_logprobs = [0] * max_requests  # by row
        self.logprobs: dict[int, int] = {}  # how many to report, for the draws that want any
        self._indices, self._rows, self._top_k = (upload.take(torch.int32, capacity) for _ in range(3))
        self._temperature, self._min_p, self._top_p = (upload.take(torch.float32, capacity) for _ in range(3))
        self._noise_keys = upload.take(torch.int64, capacity)
        self._settings = np.zeros(max_requests, _SETTINGS)
        self._last_drawn = torch.zeros(max_requests + 1, dtype=torch.int32, device=device.place)

    @staticmethod
    def upload_bytes(max_draws: int) -> int:
        return (6 * 4 + 8) * max(max_draws, _MIN_ROWS) + 7 * ALIGNMENT

    def admit(self, row: int, s: Sampling) -> None:
        stream, logprobs = noise.stream_key(s.seed, s.choice), -1 if s.logprobs is None else s.logprobs
        self._settings[row] = (s.temperature, s.min_p, s.top_k, s.top_p, stream, logprobs)
        self.prompt_logprobs[row] = s.prompt_logprobs or 0

    def fill(self, indices: NDArray[np.intp], rows: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """Takes each draw's index among the step's tokens, its request's row, and the position that it is for."""
        count, settings = len(indices), self._settings[rows]
        self._indices.host[:count], self._rows.host[:count] = indices, rows
        self._temperature.host[:count] = settings["temperature"]
        if self._temperature.host[:count].any():
            self._min_p.host[:count], self._top_p.host[:count] = settings["min_p"], settings["top_p"]
            self._top_k.host[:count] = settings["top_k"]
            self._noise_keys.host[:count] = noise.noise_keys(settings["stream"], positions)
        self.count, self.rows, self.positions = count, rows, positions
        self.logprobs = {draw: top for draw, top in enumerate(settings["logprobs"].tolist()) if top >= 0}

    @property
    def is_random(self) -> NDArray[np.bool_]:
        return np.asarray(self._temperature.host[: self.count] > 0)

    @property
    def noise_keys(self) -> NDArray[np.int64]:
        return self._noise_keys.host[: self.count]

    def indices(self, count: int) -> Tensor:
        return self._indices.device[:count]

    def sampling(self, count: int) -> SamplingBatch:
        settings = (self._temperature, self._min_p, self._top_k, self._top_p, self._noise_keys)
        return SamplingBatch(*(each.device[:count] for each in settings))

    def keep(self, token_ids: Tensor) -> None:
        """Leaves the step's tokens on the device, for the next step to run."""
        self._last_drawn[self._rows.device[: self.count]] = token_ids

    def last_drawn(self, rows: Tensor) -> Tensor:
        """A failed draw gives token 0. Its request has ended by the time that the result is read."""
        return self._last_drawn.index_select(0, rows).clamp_(min=0)
