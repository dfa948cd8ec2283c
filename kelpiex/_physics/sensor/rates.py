"""Estimates rates from each pixel's hits, and the median and mean rate of a sensor, with their errors."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

HOT_FACTOR = 10
RESOLVED_HITS = 5  # where the median pixel has fewer, its hits are no measure of the median rate
DEAD_TIME_RANGE_S = 50e-9  # the camera's is not known, so errors cover this much
_MANY = 1000
_ONE_SIGMA_TAIL = 0.15865525393145707
_LOG_HITS = np.arange(np.log(1e-6), np.log(1e3), 0.1)  # the grid of a pixel's expected hits
_BRIGHT = (0.001, 0.02, 0.05, 0.12, 0.25, 0.38)  # shares of hot or lit pixels
_MOST_HITS = 50  # more would have a likelihood that is narrower than that grid
GAP_LENGTHS = (0, *(2**n for n in range(15)))
_STRETCH_DEVIANCE = 18  # chance passes it once in 100,000 at each length
_UNSEEN_STARTS = 1.5  # a stretch's first frame looks like any empty one; this covers stretches of three
_TELLING_HITS = 2  # a frame; with fewer, a little more cross-talk would pass for many lost frames


class Estimate(NamedTuple):
    """A value, its error, and its exact 68 % interval. Where only `lower` is known, the others are NaN."""

    value: Floats
    error: Floats
    lower: Floats
    upper: Floats

    def times(self, factor: Any) -> "Estimate":
        return Estimate(*(each * factor for each in self))

    def bounded(self, where: Any) -> "Estimate":
        """Keeps only the lower end in these pixels."""
        value, error, _, upper = (np.where(where, np.nan, each) for each in self)
        return Estimate(value, error, self.lower, upper)


def counted(hits: NDArray[Any]) -> Estimate:
    """The mean of Poisson counts, with Garwood's interval."""
    distinct, which = np.unique(hits, return_inverse=True)  # the limits are slow, and many pixels are alike
    lower = np.where(distinct > 0, special.gammaincinv(distinct, _ONE_SIGMA_TAIL), 0)
    upper = special.gammaincinv(distinct + 1, 1 - _ONE_SIGMA_TAIL)
    return Estimate(hits * 1.0, np.sqrt(hits), *(each[which].reshape(hits.shape) for each in (lower, upper)))


def dead_time_share(rate: Any) -> Any:
    """By how much the true rate may exceed a counter's: m / (1 - m t) for a rate m and a dead time t."""
    busy = np.minimum(rate * DEAD_TIME_RANGE_S, 0.9)  # a counter that reaches this has a shorter dead time
    return busy / (1 - busy)


def first_photons(hits: NDArray[Any], n_frames: NDArray[Any]) -> Estimate:
    """The photons in N frames, from the H frames in which a pixel that sees only the first one fired.

    A frame is empty with the chance exp(-mean), so the photons are -N ln(1 - H / N). The interval is
    Clopper and Pearson's, put through the same formula. A pixel that always fired has only a lower end.
    """
    misses = n_frames - hits
    ends = _binomial_lower_limit(hits, n_frames), n_frames - _binomial_lower_limit(misses, n_frames)
    value, lower, upper = (n_frames * abs(np.log1p(-fired / n_frames)) for fired in (hits, *ends))
    return Estimate(value, np.sqrt(hits * n_frames / misses), lower, upper).bounded(misses == 0)


def _binomial_lower_limit(successes: NDArray[Any], trials: NDArray[Any]) -> Floats:
    """Clopper and Pearson's, in counts. It is slow at many, where Wilson's is within 0.001 sigma of it."""
    shifted = successes - 0.5
    limit = (successes - np.sqrt(shifted * (1 - shifted / trials) + 0.25)) / (1 + 1 / trials)
    few = np.minimum(successes, trials - successes) < _MANY
    # Many pixels are alike. As complex numbers, pairs are sorted quickly.
    distinct, which = np.unique(successes[few] + 1j * (trials - successes)[few], return_inverse=True)
    limit[few] = trials[few] * special.betaincinv(distinct.real, distinct.imag + 1, _ONE_SIGMA_TAIL)[which]
    return np.where(successes > 0, limit, 0)


def is_hot(rate: Any, exposure: Any) -> Any:
    """Above ten times the median. Where that is under one count, a few counts are not yet hot."""
    observed = np.asarray(rate)[~np.isnan(np.asarray(rate))]
    median = np.median(observed) if observed.size else np.nan
    return (rate > HOT_FACTOR * median) & (rate * exposure > HOT_FACTOR)


class Summary(NamedTuple):
    """A figure of the whole sensor. Where only a bound is known, the value is NaN."""

    value: float = np.nan
    error: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


def mean_rate(rate: Estimate, live_s: Floats) -> Summary:
    """Of flat arrays of the observed pixels. The error is that of counting, on this sensor."""
    if np.isnan(rate.value).any():
        return Summary(lower=float(np.fmax(rate.value, rate.lower).mean()))
    # No hit at all is not a certain zero: it gets the error of one.
    error = max(np.sqrt((rate.error**2).sum()), 1 / np.median(live_s))
    return Summary(float(rate.value.mean()), float(error / len(live_s)))


def median_rate(rate: Estimate, live_s: Floats) -> Summary:
    """The median of the pixels' true rates, from flat arrays of the observed pixels."""
    known, one_hit = np.fmax(rate.value, rate.lower), 1 / float(np.median(live_s))
    median = float(np.median(known))
    if (np.isnan(rate.value) & (known <= median)).any() or np.isnan(rate.value).mean() >= 0.5:
        return Summary(lower=median)
    if median < RESOLVED_HITS * one_hit:
        return Summary(*(one_hit * each for each in _median_of_few(known * live_s, live_s * one_hit)))
    # The error is the root of the number of pixels that noise takes across the median, over their density.
    distance = known - median
    noise = max(one_hit, rate.error[np.argmin(abs(distance))])
    spread = np.sqrt(special.ndtr(-abs(distance) / noise).sum())
    width = max(noise / 2, one_hit)
    density = np.exp(-((distance / width) ** 2) / 2).sum() / np.sqrt(2 * np.pi) * noise / width
    # The median is never noisier than its own pixel. Its steps of one hit add a third of a hit.
    return Summary(
        median, float(np.hypot(noise * (spread / density if spread < density else 1), one_hit / 3))
    )


def _median_of_few(hits: Floats, exposure: Floats) -> Summary:
    """The median of the pixels' expected hits, where most have so few that their own median is 0, 1 or 2.

    Each pixel's hits are Poisson, with a mean that is drawn from a population. In it, most pixels are
    log-normal, some may be dead, and up to 38 % are hot or lit. The likelihood weighs a grid of such
    populations, and the value and error are the mean and rms of their medians. Sensors of other shapes move
    the median by about 0.06 times its root, which is added to the error. If the error is then over half of
    the value, only an upper bound is given, two errors above.
    """
    scale = _MOST_HITS / np.maximum(hits, _MOST_HITS)
    pixels = np.round([hits * scale, np.log(exposure * scale)], 1)
    (hits, log_exposure), n_pixels = np.unique(pixels, axis=1, return_counts=True)
    log_mean = _LOG_HITS + log_exposure[:, None]
    log_chance = hits[:, None] * log_mean - np.exp(log_mean)
    chance = np.exp(log_chance - log_chance.max(axis=1, keepdims=True))

    centres = np.arange(np.log(1e-4), np.log(10), 0.08)
    axes: list[Any] = [centres, np.linspace(0.1, 1.5, 6), range(4), _BRIGHT, [0, 0.1]]
    centre, sigma, tail, bright, dead = np.ix_(*axes)
    above = _LOG_HITS.reshape(-1, 1, 1, 1, 1, 1) - centre
    low, high = np.log([[3, 3, 10, 10], [40, 1000, 40, 300]])[:, tail]
    shapes = np.exp(-((above / sigma) ** 2) / 2), (above > low) & (above < high)
    in_bulk, in_tail = (np.tensordot(chance, shape / shape.sum(axis=0), 1) for shape in shapes)
    medians = np.exp(centre + sigma * special.ndtri((0.5 - dead) / (1 - bright - dead))) + 0 * tail
    log_weight = np.log(medians)  # a flat prior on the median
    for n, is_empty, bulk, far in zip(n_pixels, hits == 0, in_bulk, in_tail, strict=True):
        log_weight += n * np.log((1 - bright - dead) * bulk + (bright * far + dead * is_empty + 1e-9))

    weight = np.exp(log_weight - special.logsumexp(log_weight))
    mean = float((weight * medians).sum())
    error = float(np.sqrt((weight * (medians - mean) ** 2).sum() + 0.06**2 * mean))
    return Summary(upper=mean + 2 * error) if error > mean / 2 else Summary(mean, error)


def after_gaps(idle: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each of `GAP_LENGTHS`: the frames that follow so many idle ones, and how many of them are idle."""
    # As the bits of one integer, a million frames take a fraction of a millisecond.
    bits = int.from_bytes(np.packbits(idle, bitorder="little").tobytes(), "little")
    counts = np.zeros((len(GAP_LENGTHS), 2), np.int64)
    counts[0], ends = (len(idle), bits.bit_count()), bits
    for row, length in enumerate(GAP_LENGTHS[1:], 1):
        if not ends:  # the last frames of `length` idle ones in a row
            break
        counts[row] = ends.bit_count() - (ends >> len(idle) - 1), (ends << 1 & bits).bit_count()
        ends &= ends << length
    return counts


def most_lost_frames(counts: NDArray[np.int64]) -> int:
    """How many frames may have been lost in idle stretches, from the sums of `after_gaps`.

    Steady frames are independent, whatever cross-talk, afterpulses or pairs do within each. So a frame after
    a gap has data with the same chance p as the others. If a likelihood ratio shows that it has less, the k
    frames with data among those n stand for only k / p live ones. The rest is stated, with its noise.
    """
    if not counts[1, 1]:
        return 0
    frames, with_data = counts[:, 0] * 1.0, counts[:, 0] - counts[:, 1]
    n, k = (
        np.array([frames[1:], frames[0] - frames[1:]]),
        np.array([with_data[1:], with_data[0] - with_data[1:]]),
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        expected, chance = n * with_data[0] / frames[0], k[1] / n[1]
        deviance = 2 * (special.kl_div(k, expected) + special.kl_div(n - k, n - expected)).sum(axis=0)
        lost, noise = n[0] - k[0] / chance, np.sqrt(k[0] * (1 - chance) * (1 + k[0] / k[1])) / chance
    found = (deviance > _STRETCH_DEVIANCE) & (lost > 0)
    return int(np.ceil((lost[found] + noise[found]).max(initial=0)))


def unsteady_range(
    hits: NDArray[Any], n_frames: NDArray[Any], n_idle: int, n_lost: int
) -> tuple[float, float]:
    """The least and the most that the steady rate can be, as factors on the mean rate.

    `n_lost` idle frames lie in stretches, and may be no live time. If more of the others are empty than
    their hits leave, that surplus may be none either: H hits in n live frames fill n (1 - exp(-H / n)) of
    them, which gives n. Or flashes or garbage brought hits, and the steady ones are -ln(empty share) a
    frame. That takes a twentieth of the frames to be empty, since a few lost frames in bright light say
    nothing about its rate.
    """
    total, per_frame = int(n_frames.max(initial=0)), float((hits / np.maximum(n_frames, 1)).sum())
    if not 0 < n_idle < total:
        return 1, 1
    n_lost = min(n_lost, n_idle)
    n_left, most = total - n_lost, 1 + _UNSEEN_STARTS * n_lost / (total - n_lost)
    # In dim frames the test allows for light that is all photon pairs.
    events = np.array(per_frame * total / (1 if per_frame > _TELLING_HITS else 2))
    if n_idle - _UNSEEN_STARTS * n_lost <= explained_idle_frames(events, np.array(n_left))[1] + 1:
        return 1, most
    live = float(total)
    for _ in range(30):
        live = (total - n_idle) / -np.expm1(-per_frame * total / live)
    least = -np.log(n_idle / total) / per_frame if 20 * n_idle > total else 1
    return least, max(most, total / live)


def explained_idle_frames(hits: NDArray[Any], n_frames: NDArray[Any]) -> tuple[float, float]:
    """The empty frames that steady light of these hits has, and the most that chance then allows.

    A tenth of the hits may be cross-talk or afterpulses, which never come in an empty frame.
    """
    per_frame = (hits / np.maximum(n_frames, 1)).sum()
    expected, most = (float(n_frames.max() * np.exp(-share * per_frame)) for share in (1, 0.9))
    return expected, most + 5 * np.sqrt(most)
