"""The CPU back end."""

from motune.backends.cpu.peak import peak
from motune.backends.cpu.target import Target
