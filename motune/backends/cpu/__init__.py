"""The CPU back end."""

from motune.backends.cpu.executable import Executable
from motune.backends.cpu.low_bit.weights import keeping_packed
from motune.backends.cpu.peak import peak
from motune.backends.cpu.target import Target, available_threads

__all__ = ["Executable", "Target", "available_threads", "keeping_packed", "peak"]
