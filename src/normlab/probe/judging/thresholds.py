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
BIG_LOGIT = 100.0  # under it, a growth does not explain a rising loss
LOGIT_GROWTH = 10.0  # so it must also have grown by this factor

# The gain, as a share of the loss that ignoring the input gives
GAINING = 0.04  # learning shuffled labels by heart reaches half of it in a few epochs
LUCKY_GAIN = 0.25  # more than a random init has
STANDARD_ERRORS = 4.0  # it is tested at every step, so the usual two would often pass by chance
WINDOW = 64  # steps over which the gain and the loss are averaged
FEWEST_STEPS = 32  # before any praise: a doomed run may look well until then

# The loss
PROGRESS = 0.03  # a smaller fall is noise
EXPLOSION = 100.0  # times its first value
NON_FINITE_STEPS = 20  # in a row; a gradient scaler or a script skips a few unharmed
BEATS_BASELINE = -math.log(0.95)  # in nats: a perplexity 5% under the baseline's
LEAP = 0.15  # of the loss or of its fall so far, whichever is more; healthy runs wobble by less
LEAP_STEPS = 5  # whose median must leap: a bad batch or two is noise
SLOW_LEAP_STEPS = 15  # likewise for a noisy loss, so that it is still told within 20
WILD = 10.0  # times the usual gradient, or the usual change of a weight
MOST_TASKS = 8  # kinds of loss; more are one task whose shape varies

# The loop
HABIT_STEPS = 8  # in a row; a skipped or an odd step is no habit
NO_GAIN_STEPS = 256  # at the full rate; the slowest healthy runs gain after about 200
NO_GAIN_LABELS = 4096  # with batches of two, a healthy run took 600 steps
COPIED = 0.98  # of the labels; with less, copying is a fair guess, as in denoising
LEAKED_LOSS = 0.2  # of the first: the model has found the copy
ALIKE_INPUTS = 1e-3  # the input's own signal; pictures in [0, 1] have a hundred times more
INPUT_RANGE = 100.0  # raw pixels spread by about 70, and still train

# The rate
JUMP, JUMP_STEPS = 3.0, 8  # times, within steps; a warmup rises so fast only in its first few
RATE_PATIENCE = 24  # steps
NEAR_ZERO = 0.05  # of the rate that a scheduler was given
SOUND_RATE = 1e-4  # a scheduler may be given 1, to set the whole rate itself
NO_RATE = 1e-9
DECAYED_AWAY = 1e-5  # of the highest rate
TRAINING_RATE = 1e-7  # the lowest that people mean, as in preference tuning
TINY_RATE = 1e-5  # only a fine-tune gains under it, and does so at once

# A rescue
KEPT_STATES = 4  # two recent ones, and two older ones for damage that builds up slowly
STATE_GAPS = 32, 256  # steps between two; it widens with the run, since each costs a copy
WILD_UPDATE = 30.0  # times the largest gradient so far; heavy tails stay under it
MOST_SKIPS = 8  # in a row; after that it is the weights, or the gradient's scale has changed
WILD_JUMP = 25.0  # times the highest rate so far; a warmup in stages goes up by ten or twenty
WILD_CHANGE = 0.2  # of a block's weights in one update, which such a jump must also come to
RESCUE_PATIENCE = 24  # steps for a leap to come back by itself
PLATEAU_PEAK = 4.0  # footholds, until there is a gain: a model is fragile on its plateau
USUAL_PEAK = 12.0  # footholds; the best peaks lay between 2 and 15
PEAK_GROWTH = 1.015  # a step, once there is a gain
PEAK_CUT = 3.0  # where a climb has failed too; the lowest rate that fails is 3 to 8 times the best
GENTLE_UPDATE = 3e-3  # of the weights' size; runs that their rate kept from learning had far more
ROUGH_UPDATE = 0.05  # likewise; runs that left a long plateau by themselves had up to 0.03
STALLED_STEPS = 96  # without a gain at the full rate, with such updates or big logits
MOST_REWINDS = 5  # without getting further than before

# A quick look
FIRST_EVIDENCE = 112  # steps; a doomed run may learn for a while
STEADY_GLANCES = 3  # in a row
WIDE_LEAD = 3.0  # margins; a deep BERT with two went on to collapse
KEPT_LEAD = 0.5  # of its best; at too high a rate a run gains, and loses it again
SAFE_MARGIN = 2.0  # under the highest rate that learns, since another seed's edge is elsewhere

# A probe of a script
PROBES_A_RUN = 8  # together they take no more steps than one run
PROBE_STEPS = 64, 1000  # shorter ones are nearly flat in the rate
SLOW_UPDATE = 0.02  # of the weights' size; a probe that has not learned with less needs more rate
UNKNOWN_RUN = 1600  # steps that a run is taken to have, if the script does not show them


def is_gone(signal: float | None, low_precision: bool) -> bool:
    return signal is not None and signal < (GONE_IN_16_BITS if low_precision else GONE)
