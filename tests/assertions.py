"""Comparisons of pytrees."""

import jax
import numpy as np


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), tolerance, tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, 0)
