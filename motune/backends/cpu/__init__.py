"""The CPU back end."""

from motune.backends.cpu.executable import Executable
from motune.backends.cpu.low_bit.weights import keeping_packed
from motune.backends.cpu.peak import peak
from motune.backends.cpu.target import Target

__all__ = ["Executable", "Target", "keeping_packed", "peak"]
