"""Describes the processor that LLVM generates code for, and detects the host's."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass, replace

from llvmlite import binding

AT_HWCAP, AT_HWCAP2 = 16, 26
#: For each AArch64 feature, the entry of Linux's auxiliary vector and the bit in it that report the feature.
ARM_FEATURES = {
    "fullfp16": (AT_HWCAP, 10),
    "dotprod": (AT_HWCAP, 20),
    "fp16fml": (AT_HWCAP, 23),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
}


@dataclass(frozen=True)
class Machine:
    """An LLVM target: a triple, a CPU name and a set of features."""

    triple: str
    cpu: str = "generic"
    #: The LLVM features that a CPU must have to run the code.
    features: tuple[str, ...] = ()
    #: LLVM features that only steer instruction selection, and require nothing of the CPU.
    tuning: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def baseline(self) -> Machine:
        """The machine with no optional features, whose code every CPU of this architecture can run."""
        return Machine(self.triple)

    @property
    def attributes(self) -> str:
        """The CPU and features as LLVM function attributes, so that one module can hold code for several machines."""
        features = ",".join(f"+{feature}" for feature in (*self.features, *self.tuning))
        return f'"target-cpu"="{self.cpu}" "target-features"="{features}"'


@functools.cache
def host_machine() -> Machine:
    """Returns the host's CPU, with every feature that both the CPU and the operating system support."""
    features = tuple(name for name, present in binding.get_host_cpu_features().items() if present)
    host = Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    if host.architecture == "aarch64" and sys.platform == "linux":
        # LLVM's host detection does not report the features in `ARM_FEATURES`.
        auxiliary = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        present = (name for name, (entry, bit) in ARM_FEATURES.items() if auxiliary(entry) >> bit & 1)
        return replace(host, features=(*features, *present))
    return host
