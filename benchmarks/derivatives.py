"""Forwards to tests/derivative_sweep.py."""

import sys

import derivative_sweep

sys.modules[__name__] = derivative_sweep
