"""Every threshold of the judge, each with its reason. docs/measurements.md has how well they do."""

import math

# The signal
GONE = 1e-8  # runs hardly ever come back from it
GONE_IN_16_BITS = 1e-6  # rounding held the signal of collapsed runs as high as 8e-7
FAINT = 1e-4  # runs do come back from it, but not after FAINT_STEPS at their full rate
FAINT_STEPS = 128
WEAK = 3e-3  # a trial that ends under it, and no better than its baseline, has collapsed
HEALTHY = 1e-2  # sound models stay over it once they have left their plateau

# The gradient of a stack's last block over its first's
STEEP = 1e3  # runs that train well stay under it, and a post-norm collapse passes it in a few steps
STEEP_STEPS = 3  # in a row; a single batch can reach it
LEVEL = 30.0  # the gradient reaches the first blocks again

# The largest attention logit
HUGE_LOGIT = 5e3  # some pretrained models have thousands, and are sound
LOGIT_GROWTH = 10.0  # so it must also have grown by this factor

# The gain, as a share of the loss that ignoring the input gives
GAINING = 0.04  # learning shuffled labels by heart reaches half of it in a few epochs
STANDARD_ERRORS = 4.0  # it is tested at every step, so the usual two would often pass by chance
WINDOW = 64  # steps over which the gain and the loss are averaged
FEWEST_STEPS = 32  # before any praise: a doomed run may look well until then
SMALLEST_UPDATE = 1e-8  # of a weight's norm over a window; less is no training

# The loss
PROGRESS = 0.03  # a smaller fall is noise
EXPLOSION = 100.0  # times its first value
NON_FINITE_STEPS = 20  # in a row; a gradient scaler or a script skips a few unharmed
BEATS_BASELINE = -math.log(0.95)  # in nats: a perplexity 5% under the baseline's

# The rate
RATE_PATIENCE = 24  # steps
NEAR_ZERO = 0.05  # of the rate that a scheduler was given
SOUND_RATE = 1e-4  # a scheduler may be given 1, to set the whole rate itself
NO_RATE = 1e-9
DECAYED_AWAY = 1e-5  # of the highest rate


def is_gone(signal: float | None, low_precision: bool) -> bool:
    return signal is not None and signal < (GONE_IN_16_BITS if low_precision else GONE)
