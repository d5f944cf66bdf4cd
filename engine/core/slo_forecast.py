"""What the slo policy expects of the near future: how long requests will take, and how much time they can spare."""

import math
from weakref import WeakKeyDictionary

from tune.engine.config.slo import LatencyLimits
from tune.engine.core.answer_lengths import AnswerLengths
from tune.engine.core.policy import StepBuilder
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.step_time_model import StepTimeModel
from tune.engine.steps import Step, StepWork

# The share of each limit that is planned for. The rest is for the API server and the client, which the core cannot see.
AIM = 0.92
# A stream is paced for a long answer if that could be on time, and else for a usual one.
_LENGTH_QUANTILES = (0.9, 0.5)


class SloForecast:
    """Forecasts for one scheduler's requests, from the steps and the answers that it has seen."""

    def __init__(self, scheduler: StepBuilder, limits: LatencyLimits) -> None:
        self.limits = limits
        self.steps = StepTimeModel()
        self.lengths = AnswerLengths()
        self._scheduler = scheduler
        self._groups = scheduler.kv_cache.groups
        self._first_token_at = WeakKeyDictionary[Request, float]()

    def observe(self, committed: ScheduledBatch, seconds: float) -> None:
        if committed and seconds > 0:
            self.steps.observe(StepWork.of(Step([chunk for _, chunk in committed]), self._groups), seconds)
        if self.limits.tpot_s < math.inf:
            for request, _ in committed:
                if request.num_produced:
                    self._first_token_at.setdefault(request, self._scheduler.now + seconds)

    @property
    def shortest_step_s(self) -> float:
        return self.steps.seconds(tokens=1, logits=1, keys=0, pairs=0)

    @property
    def gap_limit_s(self) -> float:
        """How long a step with streams may take by the ITL limit. A limit that no step could keep sets none."""
        gap_s = self.limits.itl_s / self._scheduler.stages
        if self.shortest_step_s >= gap_s:
            return math.inf
        return AIM * gap_s / self.steps.spread(self.limits.quantile)

    def decode_s(self, more_streams: int = 0) -> float:
        """Returns the time of a step that has only the present streams, and so many more."""
        lengths = [self._groups.mean_read(each.num_scheduled) for each in self._scheduler.running if each.is_decoding]
        count = max(math.ceil((len(lengths) + more_streams) / self._scheduler.stages), 1)
        keys = count * sum(lengths) / max(len(lengths), 1)
        return self.steps.seconds(tokens=count, logits=count, keys=keys, pairs=keys)

    def slack_s(self, stream: Request, decode_s: float) -> float:
        """Returns how long a stream can be held up within its TPOT and E2E limits, if its steps take `decode_s`.

        A limit that it can no longer keep does not count.
        """
        limits, now = self.limits, self._scheduler.now
        token_s = decode_s * self._scheduler.stages
        slack_s = math.inf
        if token_s < limits.tpot_s < math.inf:  # its answer may end with any token, so the mean gap must always hold
            slack_s = self._first_token_at.get(stream, now) + AIM * limits.tpot_s * stream.num_produced - now - token_s
        if limits.e2e_s < math.inf:
            for quantile in _LENGTH_QUANTILES:
                e2e_s = now + self.lengths.tokens_left(stream, quantile) * token_s - stream.arrived_at
                if e2e_s <= limits.e2e_s:
                    return min(slack_s, AIM * limits.e2e_s - e2e_s)
        return slack_s

    def first_token_deadline(self, request: Request, decode_s: float) -> float:
        """Returns when a request needs its first token: within the TTFT limit, and in time for a usual answer."""
        answer_s = (self.lengths.tokens_left(request, 0.5) - 1) * decode_s * self._scheduler.stages
        return request.arrived_at + min(self.limits.ttft_s, self.limits.e2e_s - answer_s)

    def seconds_between_ends(self, decode_s: float) -> float:
        """Returns how often one of the running requests ends, and leaves its row and its blocks to another."""
        return self.lengths.mean * decode_s * self._scheduler.stages / max(len(self._scheduler.running), 1)

    def prefill_s(self, request: Request, decode_s: float | None) -> float:
        """Returns how long the rest of a prompt takes: alone, or beside streams whose own steps take `decode_s`."""
        done = self._scheduler.kv_cache.num_cached(request) if request.row is None else request.num_scheduled
        count = len(request.tokens) - done
        pairs = count * self._groups.mean_read(done + count // 2)
        alone_s = self.steps.seconds(tokens=count, logits=1, keys=done + count, pairs=pairs)
        step_s = min(self.gap_limit_s, AIM * self.limits.tpot_s)
        if decode_s is None or step_s == math.inf:
            return alone_s
        work_s = alone_s - self.shortest_step_s
        # It shares steps with the streams until it is done, or until they are.
        shared_steps = min(math.ceil(work_s / max(step_s - decode_s, 1e-9)), self.lengths.mean)
        return work_s + shared_steps * decode_s
