"""The automatic warmup of a live model, as a policy for the rate controller."""

from torch import nn
from torch.optim import Optimizer

from normlab.core.text import percent, sentence
from normlab.live import ranks
from normlab.live.gauge import Gauge
from normlab.probe.ramp import FALLBACKS, Ramp, Response


class Warmup:
    def __init__(self, model: nn.Module, ramp: Ramp) -> None:
        self.ramp, self.gauge, self._model = ramp, Gauge(model), model
        self.news: list[str] = []  # for its owner to pass on
        self._counts = False  # the update that is under way
        self.listen()

    def listen(self) -> None:
        if not self.ramp.fallback and not self.ramp.is_done:
            self.gauge.start()

    def before_update(self, optimizer: Optimizer, rate: float) -> float:
        """The share of `rate`, which is the highest that the update would otherwise have."""
        ramp = self.ramp
        self.listen()
        # A checkpoint loader may step at a rate of zero, only to have the optimizer's state made.
        self._counts = rate > 0 and not ramp.is_done
        # A gradient scaler steps a fused optimizer even when it wants the update skipped.
        if self._counts and ramp.is_seeking and getattr(optimizer, "found_inf", None):
            self._counts = False
        if self._counts:
            ramp.follow(rate)
            if ramp.is_reading_due:
                self.gauge.read_before()
        return ramp.share

    def after_update(self, is_on_time: bool) -> None:
        ramp, response, had_fallen_back = self.ramp, Response(), self.ramp.fallback
        counts, self._counts = self._counts and is_on_time, False
        if counts and ramp.is_reading_due:
            response = Response(*ranks.geometric_means(self.gauge.read(), self._model))
        self.gauge.end_step()
        if not counts:
            return
        ramp.advance(response)
        if ramp.fallback and not had_fallen_back:
            cause = self.gauge.trouble if ramp.fallback == "unmeasured" else ""
            self.news.append(f"{sentence(FALLBACKS[ramp.fallback])} {cause}".strip())
        if ramp.fallback or ramp.is_done:
            self.gauge.stop()


def how_it_went(ramp: Ramp) -> str:
    if ramp.length is None:
        return (
            f"The run ended during its automatic warmup, after {len(ramp.shares) - 1:,} steps and "
            f"at {percent(ramp.share)} of its own rate. Train longer, or lower the peak by as much."
        )
    said = f"The warmup took {ramp.length:,} steps."
    if ramp.is_on_plateau and not ramp.fallback:
        said += f" The model has not left its plateau yet: its signal is {ramp.signal:.0e}."
    return said
