"""Plugins: callables that a router calls at start."""

from headrace.plugins._signals import SignalsHandler

__all__ = ["SignalsHandler"]
