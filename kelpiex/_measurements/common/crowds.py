"""Frames in which many pixel pairs coincide at once, as in a burst of garbage.

A frame's crowd is the number of its differences that lie near zero or join equal codes. Frames are
tallied by the power of two that their crowd reaches.
"""

from typing import Any

import numpy as np
import xarray as xr
from scipy import ndimage

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._schema.spec import Field, coordinate

NEAR_PS = 2500
CROWDS = 2 ** np.arange(21)  # up to every pair of pixels, both ways
_USUAL_SHARE = 0.99  # of the frames
_BEYOND_USUAL = 4
_FEWEST_DIFFERENCES = 12
_PEAK_SIGMAS = 4
_TELLING_SHARE = 0.1

FIELDS = {
    "crowd": coordinate("int64", ("crowd",), "most differences near zero in one frame", optional="singles"),
    "crowd_frames": Field("int64", ("crowd",), "frames with such a crowd", optional="singles", adds=True),
    "crowd_differences": Field("int64", ("crowd",), "their differences", optional="singles", adds=True),
    "burst_frames": Field("int64", (), "frames far more crowded than the rest", optional="singles"),
    "burst_share": Field("float64", (), "their share of a peak near zero", optional="singles"),
}


def bursts(sums: xr.Dataset) -> dict[str, Any]:
    """`burst_frames` and `burst_share`, of coincidences that have their residual."""
    frames, differences = (sums.variables[name].values for name in ("crowd_frames", "crowd_differences"))
    unusual = (1 - _USUAL_SHARE) * sums.variables["n_frames"].isel(lag=0).values.max() + 1
    usual = CROWDS[frames.sum() - frames.cumsum() <= unusual].min()
    is_burst = np.greater(CROWDS, _BEYOND_USUAL * usual)
    supplied = int(differences[is_burst].sum())
    excess = _peak_near_zero(sums) if supplied >= _FEWEST_DIFFERENCES else 0.0
    share = supplied / max(excess, supplied) if excess else 0.0
    return {"burst_frames": int(frames[is_burst].sum()), "burst_share": share}


def _peak_near_zero(sums: xr.Dataset) -> float:
    """Its counts, or 0 if there is none."""
    near = sums[["counts", "residual"]].sel(delta=slice(-NEAR_PS, NEAR_PS))
    counts = near.counts.isel(lag=0).sum("pair")
    residual = near.residual.sum("pair", min_count=1).fillna(counts - counts.median()).values
    lap = max(1, round(TAPS * NOMINAL_CODE_PS / (float(sums.bin_s) * 1e12)))
    for bins in (1, lap):
        excess, total = (
            ndimage.convolve1d(each, np.ones(bins), mode="constant") for each in (residual, counts)
        )
        if (excess > _PEAK_SIGMAS * np.sqrt(np.maximum(total - excess, 1))).any():
            return float(max(residual.sum(), excess.max()))
    return 0.0


def remark_on_bursts(result: xr.Dataset) -> str:
    """Empty unless a few frames supply a telling share of the peak."""
    if "burst_share" not in result or not (share := float(result.burst_share.max())) >= _TELLING_SHARE:
        return ""
    n_frames = int(result.burst_frames.max())
    return (
        f"{n_frames:,} frame{' supplies' if n_frames == 1 else 's supply'} {share:.0%} of the peak: "
        "bursts, not pairs. Leave such frames out with kx.drop_bursts (drop_bursts in a recipe)"
    )
