"""What LLVM generates code for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from llvmlite import binding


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
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)
