"""Each running request's sampling settings, and the static buffers that say what a step samples."""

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
    """The sampling settings of every row, and from them the sampler's inputs for one step.

    A sample is one token to choose. A decode has one, and one more for each draft.
    """

    def __init__(self, upload: Upload, device: Device, max_requests: int, max_samples: int) -> None:
        self.capacity = max(max_samples, _MIN_ROWS)
        # By row:
        self.prompt_logprobs = [0] * max_requests
        self.logprob_token_ids: list[tuple[int, ...]] = [()] * max_requests
        self._settings = np.zeros(max_requests, _SETTINGS)
        self._last_sampled = torch.zeros(max_requests + 1, dtype=torch.int32, device=device.place)
        # By sample of the current step:
        self.count = 0
        self.rows = np.zeros(0, np.int32)
        self.positions = np.zeros(0, np.int32)
        self.logprobs: dict[int, int] = {}  # how many to report, for the samples that want any
        self._indices = upload.take(torch.int32, self.capacity)
        self._rows = upload.take(torch.int32, self.capacity)
        self._top_k = upload.take(torch.int32, self.capacity)
        self._temperature = upload.take(torch.float32, self.capacity)
        self._min_p = upload.take(torch.float32, self.capacity)
        self._top_p = upload.take(torch.float32, self.capacity)
        self._noise_keys = upload.take(torch.int64, self.capacity)

    @staticmethod
    def upload_bytes(max_samples: int) -> int:
        """Returns the room that its seven arrays take in the upload."""
        return (6 * 4 + 8) * max(max_samples, _MIN_ROWS) + 7 * ALIGNMENT

    def admit(self, row: int, sampling: Sampling) -> None:
        stream = noise.stream_key(sampling.seed, sampling.choice)
        logprobs = -1 if sampling.logprobs is None else sampling.logprobs
        self._settings[row] = (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p, stream, logprobs)
        self.prompt_logprobs[row] = sampling.prompt_logprobs or 0
        self.logprob_token_ids[row] = sampling.logprob_token_ids

    def fill(self, indices: NDArray[np.intp], rows: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """Takes each sample's index among the step's tokens, its request's row, and the position that it is for."""
        count = len(indices)
        settings = self._settings[rows]
        self._indices.host[:count] = indices
        self._rows.host[:count] = rows
        self._temperature.host[:count] = settings["temperature"]
        if self._temperature.host[:count].any():  # greedy samples read nothing else
            self._min_p.host[:count] = settings["min_p"]
            self._top_p.host[:count] = settings["top_p"]
            self._top_k.host[:count] = settings["top_k"]
            self._noise_keys.host[:count] = noise.noise_keys(settings["stream"], positions)
        self.count = count
        self.rows = rows
        self.positions = positions
        tops = settings["logprobs"]
        self.logprobs = {index: int(tops[index]) for index in np.flatnonzero(tops >= 0).tolist()}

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
        self._last_sampled[self._rows.device[: self.count]] = token_ids

    def last_sampled(self, rows: Tensor) -> Tensor:
        """Returns the token that each row sampled last. A failed sample gives 0, and its request ends anyway."""
        return self._last_sampled.index_select(0, rows).clamp_(min=0)
