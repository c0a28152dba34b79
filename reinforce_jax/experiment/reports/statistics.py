"""Means and confidence intervals."""

import warnings
from typing import Any

import numpy as np


def compute_confidence_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Student's 95% interval of the mean over axis 0. NaN marks an absent sample; fewer than two give NaN."""
    from scipy import special  # slow to import

    count = np.sum(~np.isnan(samples), 0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        mean, standard_error = np.nanmean(samples, 0), np.nanstd(samples, 0, ddof=1) / np.sqrt(count)
    half_width = special.stdtrit(count - 1, 0.975) * standard_error
    return mean - half_width, mean + half_width


def summarize_returns(returns: np.ndarray) -> dict[str, Any]:
    """The mean, interquartile mean and interval of `[seeds, episodes]`: over seeds, or over one seed's episodes."""
    if len(returns) == 0:
        return {"mean_return": None, "iqm_return": None, "interval": None, "over": "seeds", "seed_returns": []}
    samples, over = (returns.mean(1), "seeds") if len(returns) > 1 else (returns[0], "episodes")
    quarter = len(samples) // 4
    return {
        "mean_return": float(samples.mean()),
        "iqm_return": float(np.sort(samples)[quarter : len(samples) - quarter].mean()),
        "interval": [float(bound) for bound in compute_confidence_interval(samples)] if len(samples) > 1 else None,
        "over": over,
        "seed_returns": returns.mean(1).tolist(),
    }
