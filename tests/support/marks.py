"""Lets a costly test keep a few cases in the quick run, which CI repeats on every platform."""

import pytest


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]
