"""Fits a pulse or a decay to each of many periodic histograms of times, by likelihood.

The model of a histogram is `live * (background + signal * shape)`, integrated over each bin. `live` is the
share of the frames in which the pixel could record at that time, which holds pile-up, gates and the shutter.
The shape is a Gaussian of width sigma, of which a share is delayed by an exponential of mean tau:

    cdf(x) = Phi(x / sigma) - share * exp(sigma^2 / 2 tau^2 - x / tau) * Phi(x / sigma - sigma / tau)

The tails of all earlier pulses are added as a geometric series. In a decay the share is 1, and tau is each
pixel's lifetime. In a pulse they describe the detectors' tail, which all pixels have in common.

A matched filter finds each pulse. The bins are then merged, the more the further they lie from it, and the
Poisson likelihood is maximised for all histograms at once. Times are in ps.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# "gaussian" is a pulse without a tail. "any" lets the data choose between a pulse and a decay.
Model = Literal["gaussian", "pulse", "decay", "any"]

# The parameters. The floor is the model's lowest level, which unlike the background cannot be negative.
CENTRE, SIGMA, TAU, SHARE, SIGNAL, FLOOR = range(6)
FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))

_FALSE_PULSES = 1e-3  # at most, in a histogram of steady light
_LEAST_CONTRAST = 0.5  # of the pulse's top over the floor; uneven codes give less
_SAMPLE = 24  # histograms on which the filter is chosen
_GROWTH = 1 / 6  # a merged bin is at most this share of its distance from the pulse
_TAIL_GAIN = 15  # in log-likelihood, about five sigmas
_DECAY_SHARE = 0.7
_OWN_WIDTH = 0.15  # a histogram whose sigma would have a larger relative error takes the common one
_RESOLVED = 0.35  # bins; a smaller sigma cannot be measured
_TOLERATED_MISFIT = 0.03
_PARTS = 12  # of equal expectation, for a histogram's chi-square
_NODES = 2 * np.sinh(np.linspace(-2.7, 2.5, 23))  # in errors, over which a dim pulse's centre is integrated
_SKEW = 0.08  # from this relative error on, the likelihood of a lifetime is far from Gaussian


class Fit(NamedTuple):
    """Arrays are along the histograms, and NaN where the data holds no answer."""

    found: Flags
    centre: Floats  # from the start of the first bin, within the first period
    centre_error: Floats
    fwhm: Floats
    fwhm_error: Floats
    fwhm_upper: Floats  # where the bins or codes are too wide to measure it
    common_width: Flags
    lifetime: Floats
    lifetime_error: Floats
    signal: Floats
    signal_error: Floats
    reduced_chi2: Floats
    # These hold for all histograms together.
    common_fwhm_error: float = math.nan
    misfit: float = 0.0  # the rms departure of the shape from the model, as a share of the signal
    mirrored: bool = False  # the tail comes before the pulse
    # The sums of the data and of the model in even bins, each histogram shifted to its pulse.
    pooled: Floats = np.empty((2, 0))


def fit_histograms(
    counts: Floats,
    live: Floats,
    bin_ps: float,
    model: Model,
    *,
    n_pulses: int = 1,
    code_ps: float = 0.0,
    narrowest_ps: float = 15.0,
) -> Fit:
    """Fit histograms (histogram, bin) whose ends join, and which hold `n_pulses` evenly spaced pulses.

    `code_ps` is the width of the codes whose hits were shared between the bins, which is taken out of
    `fwhm`. `narrowest_ps` is the smallest sigma that is tried.
    """
    n_bins, folds = counts.shape[1], math.gcd(counts.shape[1], n_pulses)
    axis = _Axis(n_bins // folds, bin_ps, n_bins * bin_ps / n_pulses, code_ps, max(narrowest_ps, bin_ps / 16))
    if folds > 1:
        counts, live = (each.reshape(len(each), folds, -1).sum(axis=1) for each in (counts, live / folds))
    counts = np.where(live > 0, counts, 0)
    shape = _best_filter(counts, live, axis, tails=model != "gaussian")
    if shape.mirrored:
        fit, has_tail = _fit(counts[:, ::-1], live[:, ::-1], axis, shape, model)
        if has_tail:
            return fit._replace(centre=-fit.centre % axis.period, mirrored=True, pooled=fit.pooled[:, ::-1])
        shape = shape._replace(mirrored=False)
    return _fit(counts, live, axis, shape, model)[0]


class _Axis(NamedTuple):
    n_bins: int
    bin: float
    period: float  # between pulses
    code: float
    narrowest: float

    @property
    def widest(self) -> float:
        """A wider Gaussian would reach the next pulse."""
        return max(self.period / 12, self.narrowest)

    @property
    def n_pulses(self) -> int:
        return round(self.n_bins * self.bin / self.period)


def _cdf(x: Any, sigma: Any, tau: Any, share: Any, period: float) -> Floats:
    """The photons up to `x` after a pulse, in a train of pulses of one photon each."""
    turns = np.rint(x / period)
    x = x - turns * period
    z = x / sigma
    if not np.any(share):
        return np.asarray(turns + special.ndtr(z))
    ratio = sigma / tau
    # Where the exponent is large, the Gaussian beside it is smaller still.
    exponent = ratio * (ratio / 2 - z)
    own = np.exp(np.minimum(exponent, 200)) * special.ndtr(z - ratio)
    earlier = np.exp(np.minimum(exponent - period / tau, 0)) / -np.expm1(-period / tau)
    return np.asarray(turns + special.ndtr(z) - share * (own + earlier))


class _Filter(NamedTuple):
    sigma: float
    tau: float  # 0 without a tail
    mirrored: bool = False

    def gains(self, spectra: Any, axis: _Axis, shares: tuple[float, ...]) -> Floats:
        """The log-likelihood of this pulse at each bin over that of steady light, at the best of `shares`."""
        edges = (np.arange(axis.n_bins + 1) - 0.5) * axis.bin * (-1 if self.mirrored else 1)
        pulse = abs(np.diff(_cdf(edges, self.sigma, self.tau, self.tau > 0, axis.period)))
        counts, live = spectra
        best: Any = -np.inf
        for share in shares:
            level = 1 - share + share * pulse / pulse.mean()
            kernels = fft.rfft(np.array([np.log(level), level], np.float32)).conj()
            mean = fft.irfft(live * kernels[1], axis.n_bins) / np.maximum(live[:, :1].real, 1e-9)
            gain = fft.irfft(counts * kernels[0], axis.n_bins)
            best = np.maximum(best, gain - counts[:, :1].real * np.log(np.maximum(mean, 1 - share)))
        return np.asarray(best)


def _spectra(counts: Floats, live: Floats) -> Any:
    return fft.rfft(np.array([counts, live], np.float32))


def _best_filter(counts: Floats, live: Floats, axis: _Axis, *, tails: bool) -> _Filter:
    """Of a range of shapes, the one that suits the histograms which are furthest from steady light."""
    totals = counts.sum(axis=1)
    steady = live * (totals / np.maximum(live.sum(axis=1), 1e-9))[:, None]
    power = (abs(fft.rfft(counts - steady)[:, : max(2, axis.n_bins // 16)]) ** 2).sum(axis=1)
    sample = np.argsort(power / (totals + 5))[-_SAMPLE:]
    spectra = _spectra(counts[sample], live[sample])

    def steps(first: float, last: float, factor: float) -> list[float]:
        return [first * factor**n for n in range(1 + int(math.log(max(last / first, 1), factor)))]

    # A narrower filter would see single codes.
    widths = steps(min(max(axis.narrowest, 45.0, axis.bin / 2), axis.widest), axis.widest, 2)
    filters = [_Filter(sigma, 0.0) for sigma in widths]
    for sigma in widths if tails else ():
        taus = steps(3 * sigma, axis.period / 2, 2.5)
        filters += [_Filter(sigma, tau, mirrored) for tau in taus for mirrored in (False, True)]
    return max(filters, key=lambda each: each.gains(spectra, axis, (0.2, 0.9)).max(axis=1).sum())


@dataclass(frozen=True, eq=False)
class _Data:
    """Histograms in merged bins. Each is shifted so that its pulse lies near time zero."""

    counts: Floats
    live: Floats
    edges: Floats
    axis: _Axis

    def __getitem__(self, rows: Any) -> "_Data":
        return replace(self, counts=self.counts[rows], live=self.live[rows])

    @classmethod
    def merged(cls, counts: Floats, live: Floats, axis: _Axis, sigma: float) -> "_Data":
        finest, starts = max(1, int(sigma / 2.5 / axis.bin)), [0]
        spacing = axis.period / axis.bin
        while starts[-1] < axis.n_bins:
            distance = abs(starts[-1] - spacing * round(starts[-1] / spacing))
            starts.append(starts[-1] + max(finest, int(_GROWTH * distance)))
        edges = np.minimum(starts, axis.n_bins)
        counts, live = (np.add.reduceat(each, edges[:-1], axis=1) for each in (counts, live))
        return cls(counts, live / np.diff(edges), edges * axis.bin, axis)

    def pooled(self) -> "_Data":
        weights = self.counts.sum(axis=1) / self.live.mean(axis=1)
        live = np.average(self.live, axis=0, weights=weights)
        return replace(self, counts=self.counts.sum(axis=0)[None], live=live[None])

    def shape(self, p: Floats) -> Floats:
        """The counts that one photon of signal gives, above the lowest level of the pulse train."""
        centre, sigma, tau, share = p.T[:SIGNAL, :, None]
        widths = np.diff(self.edges)
        density = np.diff(_cdf(self.edges - centre, sigma, tau, share, self.axis.period)) / widths
        density -= density.min(axis=1, where=self.live > 0, initial=np.inf, keepdims=True)
        return np.asarray(density * widths * self.live / self.axis.n_pulses)

    @property
    def level(self) -> Floats:
        """The counts that one photon of floor gives."""
        return np.asarray(self.live * (np.diff(self.edges) / self.edges[-1]))

    def expected(self, p: Floats) -> Floats:
        return np.asarray(p[:, [SIGNAL]] * self.shape(p) + p[:, [FLOOR]] * self.level + 1e-12)

    def log_likelihood(self, p: Floats) -> Floats:
        expected = self.expected(p)
        return np.asarray((self.counts * np.log(expected) - expected).sum(axis=1))

    def slopes(self, p: Floats, free: list[int]) -> tuple[Floats, Floats]:
        """The expected counts, and their derivatives as (histogram, free parameter, bin)."""
        shape, level = self.shape(p), self.level
        slopes = {SIGNAL: shape, FLOOR: level}
        for which in set(free) - slopes.keys():
            moved, step = p.copy(), 1e-5 * p[:, SIGMA if which == CENTRE else which] + 1e-9
            moved[:, which] += step
            slopes[which] = (self.shape(moved) - shape) * (p[:, SIGNAL] / step)[:, None]
        expected = p[:, [SIGNAL]] * shape + p[:, [FLOOR]] * level + 1e-12
        return expected, np.stack([slopes[which] for which in free], axis=1)

    def bounded(self, p: Floats) -> Floats:
        axis = self.axis
        p = p.clip(
            [-np.inf, axis.narrowest, 0, 0, 0.1, 0.01],
            [np.inf, axis.widest, 5 * axis.period, 1, np.inf, np.inf],
        )
        p[:, TAU] = np.maximum(p[:, TAU], p[:, SIGMA] / 6)
        return p

    def information(self, p: Floats, free: list[int], expected: Floats, slopes: Floats) -> Floats:
        """Fisher's, plus a little that keeps it regular where the data says nothing of a parameter."""
        vague = 10 * (p + p[:, [SIGNAL]] * (np.arange(6) == FLOOR) + 1)
        vague[:, CENTRE] = self.axis.period
        fisher = (slopes / expected[:, None]) @ slopes.transpose(0, 2, 1)
        return np.asarray(fisher + np.eye(len(free)) / vague[:, free, None] ** 2)

    def maximised(self, p: Floats, free: list[int]) -> Floats:
        """By Fisher scoring, with the damping of Levenberg and Marquardt for each histogram."""
        p = self.bounded(p)
        best, damping, rows = self.log_likelihood(p), np.full(len(p), 0.01), np.arange(len(p))
        for _ in range(60):
            if not len(rows):
                break
            data, now = self[rows], p[rows]
            expected, slopes = data.slopes(now, free)
            score = (slopes @ (data.counts / expected - 1)[..., None])[..., 0]
            matrix = data.information(now, free, expected, slopes)
            # A parameter that presses against its bound stays there.
            pushed = now.copy()
            pushed[:, free] += np.sign(score) * 1e-6
            moves = data.bounded(pushed)[:, free] == pushed[:, free]
            diagonal = np.eye(len(free)) * matrix
            matrix = matrix * moves[:, None] * moves[..., None] + diagonal * damping[rows, None, None]
            step = np.linalg.solve(matrix, (score * moves)[..., None])[..., 0]
            tried = now.copy()
            tried[:, free] += step
            scales = [SIGMA, TAU, SIGNAL]
            tried[:, scales] = tried[:, scales].clip(now[:, scales] / 3, now[:, scales] * 3)
            tried[:, FLOOR] = np.maximum(tried[:, FLOOR], now[:, FLOOR] / 30)
            tried = data.bounded(tried)
            value = data.log_likelihood(tried)
            better = value > best[rows]
            p[rows[better]], best[rows[better]] = tried[better], value[better]
            damping[rows] = np.where(better, damping[rows] / 3, np.maximum(8 * damping[rows], 0.1))
            rows = rows[(step * score).sum(axis=1) > 2e-3]
        return p

    def covariance(self, p: Floats, free: list[int]) -> Floats:
        """Of all six parameters, with zeros for those that are fixed.

        A code's hit is shared between bins in fixed parts, where a Poisson count would fall into one of them
        at random. The variance that this saves is taken off Fisher's, with the sandwich formula.
        """
        expected, slopes = self.slopes(p, free)
        inverse = np.linalg.inv(self.information(p, free, expected, slopes))
        code, widths = self.axis.code, np.diff(self.edges)
        spread = np.where(widths < code, (code**2 + widths**2) / 12, code * widths / 6)[1:]
        steps = np.diff(slopes / expected[:, None]) / ((widths[1:] + widths[:-1]) / 2)
        between = np.sqrt(expected[:, 1:] * expected[:, :-1]) * spread * (code > 0)
        saved = inverse @ ((steps * between[:, None]) @ steps.transpose(0, 2, 1)) @ inverse
        share = (np.diagonal(saved, 0, 1, 2) / np.diagonal(inverse, 0, 1, 2)).max(axis=1)
        saved *= np.minimum(1, 0.6 / np.maximum(share, 1e-9))[:, None, None]
        full = np.zeros((len(p), 6, 6))
        full[np.ix_(range(len(p)), free, free)] = inverse - saved
        return full

    def unbiased(self, p: Floats, free: list[int]) -> Floats:
        """Takes off the bias of order 1 / photons, which would otherwise stay in a mean over many pixels.

        It is `-C J' (tr(C H) / m) / 2`, with the covariance C, and the model m with its first and second
        derivatives J and H. The trace is taken by stepping along the axes of C.
        """
        expected, slopes = self.slopes(p, free)
        inverse = np.linalg.inv(self.information(p, free, expected, slopes))
        errors = np.sqrt(np.diagonal(inverse, 0, 1, 2))
        sizes, axes = np.linalg.eigh(inverse / errors[:, None] / errors[..., None])
        curvature, length = np.zeros(expected.shape), 0.05
        for n in range(len(free)):
            step = np.zeros(p.shape)
            step[:, free] = length * np.sqrt(abs(sizes[:, [n]])) * axes[..., n] * errors
            step *= (abs(step[:, [SIGMA, TAU]]) < p[:, [SIGMA, TAU]] / 2).all(axis=1, keepdims=True)
            curvature += (self.expected(p + step) + self.expected(p - step) - 2 * expected) / length**2
        bias = -(inverse @ (slopes @ (curvature / expected)[..., None]))[..., 0] / 2
        p = p.copy()
        p[:, free] -= bias.clip(-errors / 2, errors / 2)
        return self.bounded(p)

    def along_centre(self, p: Floats, covariance: Floats) -> Floats:
        """Parameters (node, histogram, parameter) that scan the centre, with the others following it."""
        variance = covariance[:, CENTRE, CENTRE]
        # Before a sharp rise, the first photon comes about tau / signal late.
        scale = np.minimum(np.sqrt(variance), 3 * p[:, SIGMA] + self.axis.bin)
        scale = np.hypot(scale, p[:, SHARE] * p[:, TAU] / (p[:, SIGNAL] + 1))
        direction = covariance[:, CENTRE] * (scale / variance)[:, None]
        return np.array([self.bounded(p + node * direction) for node in _NODES])

    def scanned(self, nodes: Floats) -> Floats:
        """The logarithm of each node's weight in an integral over the centre."""
        return np.array([self.log_likelihood(each) for each in nodes]) + np.log(np.gradient(_NODES))[:, None]


def _fit(counts: Floats, live: Floats, axis: _Axis, shape: _Filter, model: Model) -> tuple[Fit, bool]:
    """The fit, and whether the pulse has a significant tail."""
    shares = (0.03, 0.3, 0.95)
    spectra = _spectra(counts, live)
    filters = {_Filter(shape.sigma, factor * shape.tau) for factor in (0.4, 1, 2.5)}
    gains = np.max([each.gains(spectra, axis, shares) for each in filters], axis=0)
    trials = len(shares) * len(filters) * axis.period / max(shape.sigma, axis.bin)
    rows = np.flatnonzero(gains.max(axis=1) > math.log(trials / _FALSE_PULSES))
    if not len(rows):
        return _spread_over(len(counts), rows, {}), False
    origin = gains[rows].argmax(axis=1)
    counts, live, n_histograms = counts[rows], live[rows], len(counts)
    hidden = np.zeros(len(rows), bool)
    if model in ("decay", "any") and shape.tau:
        origin, hidden = _behind_gates(live, origin, round(3 * shape.sigma / axis.bin) + 1)
    shifted = np.arange(len(rows))[:, None], (origin[:, None] + np.arange(axis.n_bins)) % axis.n_bins
    counts, live = counts[shifted], live[shifted]
    # What may be left of a hidden rise is no part of the decay.
    rise = np.ix_(hidden, np.arange(axis.n_bins) * axis.bin < 3 * shape.sigma)
    counts[rise] = live[rise] = 0
    usable = counts.sum(axis=1) > 0
    rows, origin, hidden, counts, live = (each[usable] for each in (rows, origin, hidden, counts, live))
    if not len(rows):
        return _spread_over(n_histograms, rows, {}), False
    data = _Data.merged(counts, live, axis, shape.sigma)

    start = np.array([axis.bin / 2, shape.sigma, max(shape.tau, 3 * shape.sigma), shape.tau > 0, 0, 0])
    has_tail = bool(hidden.all())
    if not hidden.all():
        start, has_tail = _common_shape(data[~hidden], start, model)
    is_decay = model == "decay" or (model == "any" and start[SHARE] > _DECAY_SHARE and has_tail)
    if is_decay:
        start[SHARE] = 1
    else:
        # A pulse that lies within one bin is then put at the middle of that bin.
        axis = axis._replace(narrowest=max(axis.narrowest, 0.9 * _RESOLVED * axis.bin))
        data = replace(data, axis=axis)
    p = np.tile(start, (len(rows), 1))
    p[hidden, CENTRE], p[hidden, SIGMA] = -6 * axis.narrowest, axis.narrowest
    p = _with_amounts(data, p)

    free = [TAU, SIGNAL, FLOOR] if is_decay else [SIGNAL, FLOOR]
    errors, common, common_error = np.full(p.shape, np.nan), np.zeros(len(p), bool), math.nan
    if hidden.any():
        p[hidden], errors[hidden] = _estimates(data[hidden], p[hidden], free)
    if not hidden.all():
        seen = ~hidden
        p[seen], errors[seen], common[seen], common_error = _with_rise(data[seen], p[seen], free)

    expected = data.expected(p)
    floor = p[:, [FLOOR]] * data.level
    above = (expected - floor).sum(axis=1)
    found = ((expected - floor) / (floor + 1e-9)).max(axis=1) > _LEAST_CONTRAST
    # The model is smooth, where the histogram is a staircase of codes, or of bins wider than the pulse.
    stairs = np.nan_to_num(axis.code**2 / 24 / np.maximum(errors[:, CENTRE], 1e-3) ** 2)
    if not is_decay:
        stairs += above * (p[:, SIGMA] < _RESOLVED * axis.bin)
    tolerated = stairs + _TOLERATED_MISFIT**2 * above
    chi2, freedom = _chi_square(data, expected, len(free) + 2)
    errors *= np.sqrt(1 + np.maximum(chi2 - special.chdtri(freedom, 1e-5) - tolerated, 0))[:, None]
    values = _in_users_terms(p, errors, axis, is_decay) | {"reduced_chi2": chi2 / (freedom + stairs / 8)}
    values["centre"] = (values["centre"] + origin * axis.bin) % axis.period
    for name in values:
        if not name.startswith(("lifetime", "reduced")):
            values[name][hidden] = np.nan
    values["common_width"] = common
    # A TDC that is stuck at one code looks like a pulse, but without the jitter that all others have.
    sharp = np.isfinite(values["fwhm_upper"])
    if sharp.mean() < 0.5 and np.median(p[:, SIGMA]) > 0.75 * max(axis.code, axis.bin):
        found &= ~sharp
    fit = _spread_over(n_histograms, rows[found], {name: each[found] for name, each in values.items()})
    if found.any():
        fine = _Data(
            counts[found], live[found], np.linspace(0, axis.n_bins * axis.bin, axis.n_bins + 1), axis
        )
        fit = fit._replace(
            common_fwhm_error=common_error * FWHM_PER_SIGMA,
            misfit=_misfit(data.counts[found], expected[found], above[found].sum(), tolerated[found].sum()),
            pooled=np.array([fine.counts.sum(axis=0), fine.expected(p[found]).sum(axis=0)]),
        )
    return fit, has_tail


def _spread_over(n_histograms: int, rows: NDArray[np.int64], values: dict[str, Any]) -> Fit:
    arrays: dict[str, Any] = {
        name: np.zeros(n_histograms, bool)
        if name in ("found", "common_width")
        else np.full(n_histograms, np.nan)
        for name in Fit._fields
        if name not in Fit._field_defaults
    }
    for name, each in (values | {"found": True}).items():
        arrays[name][rows] = each
    return Fit(**arrays)


def _behind_gates(live: Floats, origin: NDArray[np.int64], reach: int) -> tuple[NDArray[np.int64], Flags]:
    """Finds the decays whose rise a gate or the shutter hides. Their origin moves to where it opens."""
    n_bins, rows = live.shape[1], np.arange(len(live))[:, None]
    hidden = (live[rows, (origin[:, None] + np.arange(-reach, reach + 1)) % n_bins] == 0).any(axis=1)
    if not hidden.any():
        return origin, hidden
    opens = (live > 0) & (np.roll(live, 1, axis=1) == 0)
    # In a few histograms, chance leaves a gap after the opening that looks like a rise.
    hidden = (hidden | (hidden.mean() > 0.7)) & opens.any(axis=1)
    ahead = (np.arange(n_bins) - origin[:, None]) % n_bins
    is_open = live[rows, origin[:, None]] > 0
    opening = np.where(opens, np.where(is_open, -ahead % n_bins, ahead), n_bins).argmin(axis=1)
    return np.where(hidden, opening, origin), hidden


def _with_amounts(data: _Data, p: Floats) -> Floats:
    """Starting values of the signal and the floor, by a few rounds of expectation and maximisation."""
    p = data.bounded(p)
    parts = np.stack([data.shape(p), data.level])
    seen = np.maximum(parts.sum(axis=2), 1e-9)
    amounts = data.counts.sum(axis=1) / 2 / seen
    for _ in range(8):
        each = amounts[..., None] * parts
        amounts = (each * (data.counts / (each.sum(axis=0) + 1e-12))).sum(axis=2) / seen
    p[:, SIGNAL:] = amounts.T
    return p


def _common_shape(data: _Data, start: Floats, model: Model) -> tuple[Floats, bool]:
    """The shape of all histograms together, and whether it has a significant tail."""
    pooled, free = data.pooled(), [CENTRE, SIGMA, SIGNAL, FLOOR]

    def fitted(data: _Data, shape: Floats, free: list[int], **changes: float) -> tuple[Floats, float]:
        p = np.tile(shape, (len(data.counts), 1))
        p[:, SHARE] = changes.get("share", shape[SHARE])
        p = data.maximised(_with_amounts(data, p), free)
        return p[0], float(data.log_likelihood(p).sum())

    plain, without = fitted(pooled, start, free, share=0)
    if model == "gaussian":
        return plain, False
    if model == "decay":
        tailed, with_tail = fitted(pooled, start, [*free, TAU], share=1)
        return tailed, with_tail - without > _TAIL_GAIN
    tries = [fitted(pooled, start, [*free, TAU, SHARE], share=share) for share in (0.3, 0.95)]
    tailed, with_tail = max(tries, key=lambda each: each[1])
    # Pixels of different widths add up to a peak with wings, so the single histograms have the last word.
    some = data[:: len(data.counts) // 256 + 1]
    if with_tail - without > _TAIL_GAIN < fitted(some, tailed, free)[1] - fitted(some, plain, free)[1]:
        return tailed, True
    return plain, False


def _estimates(data: _Data, p: Floats, free: list[int]) -> tuple[Floats, Floats]:
    p = data.unbiased(data.maximised(p, free), free)
    errors = np.sqrt(np.diagonal(data.covariance(p, free), 0, 1, 2))
    if (skew := errors[:, TAU] > _SKEW * p[:, TAU]).any():
        p[skew, TAU], errors[skew, TAU] = _skew_lifetimes(data[skew], p[skew], errors[skew, TAU])
    return p, errors


def _skew_lifetimes(data: _Data, p: Floats, error: Floats) -> tuple[Floats, Floats]:
    """The mean and rms of the lifetime under its profile likelihood.

    The mean has a flat prior on the rate, which leaves the least bias. The rms has one on the logarithm, so
    that the error covers the long side.
    """
    steps = np.linspace(-4, 4, 17)[:, None] * np.minimum(error / p[:, TAU], 0.4)
    taus, values, p = p[:, TAU] * np.exp(steps), [], p.copy()
    for tau in taus:
        p[:, TAU] = tau
        decay, floor = (
            each / each.sum(axis=1, keepdims=True) + 1e-30 for each in (data.shape(p), data.level)
        )
        share = np.full((len(p), 1), 0.5)
        for _ in range(10):  # Newton's steps for the decay's share of the hits
            slope = (decay - floor) / (floor + share * (decay - floor))
            score, curvature = ((data.counts * each).sum(axis=1, keepdims=True) for each in (slope, slope**2))
            share = np.clip(share + score / (curvature + 1e-9), share / 3, 1 - (1 - share) / 5)
        values.append((data.counts * np.log(floor + share * (decay - floor))).sum(axis=1))
    mean = (special.softmax(np.array(values) - steps, axis=0) * taus).sum(axis=0)
    weights = special.softmax(np.array(values), axis=0)
    return mean, np.sqrt((weights * (taus - mean) ** 2).sum(axis=0))


def _with_rise(data: _Data, p: Floats, free: list[int]) -> tuple[Floats, Floats, Flags, float]:
    """Fits centre and sigma too. Also returns which take the common sigma, and the error of that."""
    free, errors = [CENTRE, *free], np.empty(p.shape)
    p = data.maximised(p, free)
    own_error = np.sqrt(data.covariance(p, [*free, SIGMA])[:, SIGMA, SIGMA])
    dim, common_error = own_error > _OWN_WIDTH * p[:, SIGMA], math.nan
    if not dim.all():
        p[~dim], errors[~dim] = _estimates(data[~dim], p[~dim], [*free, SIGMA])
    if not dim.any():
        return p, errors, dim, common_error

    data, q = data[dim], p[dim]
    if dim.mean() < 0.5:
        q[:, SIGMA] = np.median(p[~dim, SIGMA])
        common_error = float(p[~dim, SIGMA].std() / math.sqrt((~dim).sum()))
    else:
        q[:, SIGMA], common_error = _common_sigma(data, q, free)
    q = data.maximised(q, free)
    nodes = data.along_centre(q, data.covariance(q, free))
    q, spread = _estimates(data, q, free)
    # A few photons on the rise give a skew likelihood, so its mean and rms are taken instead of its top.
    weights = special.softmax(data.scanned(nodes), axis=0)
    q[:, CENTRE] = (weights * nodes[..., CENTRE]).sum(axis=0)
    variance = (weights * (nodes[..., CENTRE] - q[:, CENTRE]) ** 2).sum(axis=0)
    spread[:, CENTRE] = np.sqrt(variance + np.diff(nodes[..., CENTRE], axis=0).min(axis=0) ** 2 / 12)
    spread[:, SIGMA] = np.sqrt(data.covariance(q, [*free, SIGMA])[:, SIGMA, SIGMA])
    p[dim], errors[dim] = q, spread
    return p, errors, dim, common_error


def _common_sigma(data: _Data, p: Floats, free: list[int]) -> tuple[float, float]:
    """The sigma of many dim histograms, and its error.

    Each centre is integrated out. Fitted instead, it would follow its few photons and narrow the rise.
    """
    every = len(p) // 400 + 1
    data, p, step, axis = data[::every], p[::every].copy(), 0.15, data.axis
    sigma, curvature = float(p[0, SIGMA]), 1.0
    for _ in range(5):
        p[:, SIGMA] = sigma
        p = data.maximised(p, free)
        nodes, values = data.along_centre(p, data.covariance(p, free)), []
        for factor in np.exp([-step, 0, step]):
            nodes[..., SIGMA] = factor * sigma
            values.append(special.logsumexp(data.scanned(nodes), axis=0).sum())
        curvature = max((2 * values[1] - values[0] - values[2]) / step**2, 1.0)
        move = float(np.clip((values[2] - values[0]) / (2 * step) / curvature, -0.5, 0.5))
        sigma, before = float(np.clip(sigma * math.exp(move), axis.narrowest, axis.widest)), sigma
        if abs(math.log(sigma / before)) < step:
            break
    return sigma, sigma / math.sqrt(curvature)


def _chi_square(data: _Data, expected: Floats, n_free: int) -> tuple[Floats, Floats]:
    """Each histogram's chi-square over a few parts of about equal counts, and its degrees of freedom."""
    cells = np.unique(data.edges[:-1] // max(2 * data.axis.code, 1), return_index=True)[1]
    counts, expected = (np.add.reduceat(each, cells, axis=1) for each in (data.counts, expected))
    middle = (expected.cumsum(axis=1) - expected / 2) / expected.sum(axis=1, keepdims=True)
    part = np.minimum(_PARTS * middle, _PARTS - 1).astype(int) + _PARTS * np.arange(len(counts))[:, None]
    seen, model = (
        np.bincount(part.ravel(), each.ravel(), _PARTS * len(counts)).reshape(-1, _PARTS)
        for each in (counts, expected)
    )
    chi2 = ((seen - model) ** 2 / np.maximum(model, 1)).sum(axis=1)
    freedom = np.maximum((model > 0.5).sum(axis=1) - n_free + 1, 1)
    return chi2, freedom


def _misfit(counts: Floats, expected: Floats, signal: float, tolerated: float) -> float:
    """The root of the pooled histogram's excess chi-square for each photon of signal."""
    seen, model = counts.sum(axis=0), expected.sum(axis=0)
    chi2 = (2 * (seen - model) ** 2 / np.maximum(seen + model, 1)).sum()
    # Aligning each histogram on its own photons leaves a small pattern, which grows with their number.
    excess = chi2 - special.chdtri(len(seen), 1e-5) - len(counts)
    return math.sqrt(max(excess - tolerated, 0) / signal)


def _in_users_terms(p: Floats, errors: Floats, axis: _Axis, is_decay: bool) -> dict[str, Any]:
    # A hit is rounded to its code, and then spread over that code's width.
    blur = axis.code**2 / 6
    sigma = np.sqrt(np.maximum(p[:, SIGMA] ** 2 - blur, 1))
    # Sheppard's terms: a pulse that is narrow beside a code or a bin is drawn to the middle of it.
    ripples = [
        np.exp(-2 * (np.pi * its / max(width, 1)) ** 2)
        for its, width in ((sigma, axis.code), (p[:, SIGMA], axis.bin))
    ]
    centre_error = np.hypot(errors[:, CENTRE], axis.code / np.pi * ripples[0])
    if not is_decay:
        centre_error = np.hypot(
            centre_error, axis.bin / np.pi * np.where(p[:, SIGMA] < _RESOLVED * axis.bin, 0.9, ripples[1])
        )
    # The second term is by how much simulated widths scatter with the pulse's place among the codes.
    by_codes = axis.code * np.minimum((axis.code / sigma) ** 4 / 270, 0.3)
    sigma_error = np.hypot(errors[:, SIGMA] * p[:, SIGMA] / sigma, by_codes)
    top, fwhm, slope = 0.0, FWHM_PER_SIGMA * sigma, FWHM_PER_SIGMA
    if not is_decay and p[0, SHARE]:
        top, fwhm, slope = _top_and_fwhm(sigma, p[0, TAU], p[0, SHARE])
    too_narrow = (sigma < _RESOLVED * axis.code) | (p[:, SIGMA] < _RESOLVED * axis.bin)
    unknown = np.where(too_narrow | (p[:, SIGMA] >= axis.widest), np.nan, 1)
    known = np.where(is_decay & (errors[:, TAU] < p[:, TAU]) & (p[:, TAU] > p[:, SIGMA] / 3), 1, np.nan)
    limit = np.maximum(fwhm, FWHM_PER_SIGMA * max(axis.code, axis.bin) / 2)
    return {
        "centre": p[:, CENTRE] + top,
        "centre_error": centre_error,
        "fwhm": unknown * fwhm,
        "fwhm_error": unknown * slope * sigma_error,
        "fwhm_upper": np.where(too_narrow, limit, np.nan),
        "lifetime": known * p[:, TAU],
        "lifetime_error": known * errors[:, TAU],
        "signal": p[:, SIGNAL].copy(),
        "signal_error": errors[:, SIGNAL].copy(),
    }


def _top_and_fwhm(sigma: Floats, tau: float, share: float) -> tuple[Any, Any, Any]:
    """Of a pulse with a tail: where its top lies, its width, and how that grows with sigma."""
    table = np.geomspace(0.99 * sigma.min(), 1.01 * sigma.max(), 24)
    tops, widths = [], []
    for each in table:
        edges = np.linspace(-4 * each, 4 * each + (2 * tau if share > 0.5 else min(2 * tau, 20 * each)), 4001)
        x, y = (edges[1:] + edges[:-1]) / 2, np.diff(_cdf(edges, each, tau, share, 1e9))
        top = int(y.argmax())
        rise = np.interp(y[top] / 2, y[: top + 1], x[: top + 1])
        tops.append(x[top])
        widths.append(np.interp(-y[top] / 2, -y[top:], x[top:]) - rise)
    at, fwhm, slope = (np.interp(sigma, table, each) for each in (tops, widths, np.gradient(widths, table)))
    return at, fwhm, slope
