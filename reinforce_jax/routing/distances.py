"""Edge length metrics. Upper-case names follow TSPLIB 95 (Reinelt), except FLOOR_2D and EXACT_2D from LKH-3."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MEAN_EARTH_RADIUS_KM = 6371.0088
_TSPLIB_RADIUS_KM, _TSPLIB_PI = 6378.388, 3.141592


class Metric(NamedTuple):
    compute_distances: Callable[[np.ndarray, np.ndarray], np.ndarray]  # [..., 2], [..., 2] -> [...], unrounded
    round_distances: Callable[[np.ndarray], np.ndarray] = np.asarray
    to_radians: Callable[[np.ndarray], np.ndarray] | None = None  # spherical metrics: to latitude and longitude

    def compute_lengths(self, a: np.ndarray, b: np.ndarray, rounded: bool = True) -> np.ndarray:
        distances = self.compute_distances(a, b)
        return self.round_distances(distances) if rounded else distances

    def project_to_plane(self, points: np.ndarray) -> np.ndarray:
        """Apply an azimuthal equidistant projection about the centroid to spherical `points`, `[n, 2]`."""
        if self.to_radians is None:
            return points
        vectors = _to_unit_vectors(self.to_radians(points))
        x, y, z = vectors.sum(0)
        latitude, longitude = math.atan2(z, math.hypot(x, y)), math.atan2(y, x)
        local_axes = np.array([[0, longitude + np.pi / 2], [latitude + np.pi / 2, longitude], [latitude, longitude]])
        east, north, up = _to_unit_vectors(local_axes) @ vectors.T
        angle, bearing = np.arctan2(np.hypot(east, north), up), np.arctan2(north, east)
        return np.stack([angle * np.cos(bearing), angle * np.sin(bearing)], 1)


def _to_unit_vectors(radians: np.ndarray) -> np.ndarray:
    latitude, longitude = radians[..., 0], radians[..., 1]
    return np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], -1)


def _make_spherical_metric(radius: float, to_radians: Callable, round_distances: Callable = np.asarray) -> Metric:
    def compute_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = _to_unit_vectors(to_radians(a)), _to_unit_vectors(to_radians(b))
        return radius * np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), (a * b).sum(-1))

    return Metric(compute_distances, round_distances, to_radians)


def _compute_euclidean(a: np.ndarray, b: np.ndarray, divisor: int = 1) -> np.ndarray:
    return np.sqrt(np.square(a - b).sum(-1) / divisor)


def _round_down(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64)


def _round_up(x: np.ndarray) -> np.ndarray:
    return _round_down(np.ceil(x))


def _round_half_up(x: np.ndarray) -> np.ndarray:
    return _round_down(x + 0.5)


def _convert_degrees_and_minutes(points: np.ndarray) -> np.ndarray:
    degrees = np.trunc(points)
    return _TSPLIB_PI * (degrees + (points - degrees) * 5 / 3) / 180


METRICS = {
    "euclidean": Metric(_compute_euclidean),
    "great_circle": _make_spherical_metric(_MEAN_EARTH_RADIUS_KM, np.radians),
    "EUC_2D": Metric(_compute_euclidean, _round_half_up),
    "CEIL_2D": Metric(_compute_euclidean, _round_up),
    "FLOOR_2D": Metric(_compute_euclidean, _round_down),
    "EXACT_2D": Metric(lambda a, b: 1000 * _compute_euclidean(a, b), _round_half_up),
    "MAN_2D": Metric(lambda a, b: np.abs(a - b).sum(-1), _round_half_up),
    "MAX_2D": Metric(lambda a, b: np.abs(a - b).max(-1), _round_half_up),
    "ATT": Metric(lambda a, b: _compute_euclidean(a, b, 10), _round_up),
    "GEO": _make_spherical_metric(_TSPLIB_RADIUS_KM, _convert_degrees_and_minutes, lambda x: _round_down(x + 1)),
}
