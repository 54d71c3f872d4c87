"""What LLVM generates code for."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass, replace

from llvmlite import binding

AT_HWCAP, AT_HWCAP2 = 16, 26
#: Where Linux's auxiliary vector tells of each AArch64 feature: the entry, and the bit.
ARM_FEATURES = {
    "fullfp16": (AT_HWCAP, 10),
    "dotprod": (AT_HWCAP, 20),
    "fp16fml": (AT_HWCAP, 23),
    "i8mm": (AT_HWCAP2, 13),
    "bf16": (AT_HWCAP2, 14),
}


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str = "generic"
    #: What a CPU must have to run the code.
    features: tuple[str, ...] = ()
    #: LLVM features that only steer its choice of instructions.
    tuning: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def baseline(self) -> Machine:
        """What every CPU of this architecture can run."""
        return Machine(self.triple)

    @property
    def attributes(self) -> str:
        """As attributes of an LLVM function, so that one module can hold code for several machines."""
        features = ",".join(f"+{feature}" for feature in (*self.features, *self.tuning))
        return f'"target-cpu"="{self.cpu}" "target-features"="{features}"'


@functools.cache
def host_machine() -> Machine:
    """This CPU, with every feature that it and the operating system support."""
    features = tuple(name for name, present in binding.get_host_cpu_features().items() if present)
    host = Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    if host.architecture == "aarch64" and sys.platform == "linux":
        # LLVM does not report these.
        auxiliary = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        present = (name for name, (entry, bit) in ARM_FEATURES.items() if auxiliary(entry) >> bit & 1)
        return replace(host, features=(*features, *present))
    return host
