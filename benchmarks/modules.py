"""PyTorch modules, tuned with one call, against eager PyTorch and ONNX Runtime.

Run it with `python -m benchmarks.modules`, in an environment of its own, since transformers needs older tokenizers than
the other benchmarks do. docs/pytorch.md lists what it needs.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from scipy import signal
from scipy.io import wavfile
from torch import nn
from torch.utils._pytree import tree_leaves

import motune
from benchmarks import photographs
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race

BUDGET = 1e-3
RECORDINGS = Path("/usr/share/sounds/alsa")

#: A module, the calls to tune on, and calls that tuning does not see.
Case = tuple[object, list[dict], list[dict]]


def _texts(name: str, **more: object) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prose = [each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 300][::4]
    batches = (prose[start : start + 4] for start in range(0, 48, 4))
    calls = [
        {**tokenizer(x, padding=True, truncation=True, max_length=128, return_tensors="pt"), **more} for x in batches
    ]
    return transformers.AutoModel.from_pretrained(name), calls[:6], calls[6:]


def _images(module: object, argument: str) -> Case:
    known, fresh = photographs.known(*photographs.IMAGENET), photographs.fresh(2, *photographs.IMAGENET)
    known, fresh = ([{argument: torch.from_numpy(x["pixel_values"]).contiguous()} for x in y] for y in (known, fresh))
    return module, known, fresh


def _speech() -> list[np.ndarray]:
    """At 16 kHz."""
    return [signal.resample_poly(wavfile.read(path)[1] / 2**15, 1, 3) for path in sorted(RECORDINGS.glob("*_*.wav"))]


def _pretrained(name: str) -> Case:
    return _images(transformers.AutoModel.from_pretrained(name), "pixel_values")


def _timm(name: str, pretrained: bool) -> Case:
    return _images(timm.create_model(name, pretrained=pretrained), "x")


def _whisper() -> Case:
    features = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    calls = [dict(features(each, sampling_rate=16000, return_tensors="pt")) for each in _speech()]
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, calls[:4], calls[4:]


def _unet() -> Case:
    """With random weights."""

    def block(wide: int, narrow: int) -> nn.Module:
        layers = ((nn.Conv2d(n, narrow, 3, padding=1), nn.BatchNorm2d(narrow), nn.ReLU()) for n in (wide, narrow))
        return nn.Sequential(*(each for layer in layers for each in layer))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
            self.grow = nn.ModuleList([nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(32, 16, 2, 2)])
            self.up, self.head = nn.ModuleList([block(96, 32), block(32, 16)]), nn.Conv2d(16, 2, 1)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            skips = []
            for down in self.down:
                skips.append(x := down(nn.functional.max_pool2d(x, 2) if skips else x))
            for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
                x = up(torch.cat([grow(x), skip], 1))
            return self.head(x)

    return _images(UNet(), "x")


def _lstm() -> Case:
    """With random weights, on the spectra of speech."""
    spectra = (signal.spectrogram(each, nperseg=254, noverlap=94)[2].T for each in _speech())
    calls = [
        {"input": torch.tensor(np.log10(x[None] + 1e-9) / 4 + 1.5, dtype=torch.float32).contiguous()} for x in spectra
    ]
    return torch.nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True), calls[:4], calls[4:]


#: Each with the least speedup that its plan should have on AVX2, if there is a target.
CASES: dict[str, tuple[Callable[[], Case], float | None]] = {
    "MiniLM": (partial(_texts, "sentence-transformers/all-MiniLM-L6-v2"), 1.2),
    "DINOv2": (partial(_pretrained, "facebook/dinov2-small"), 1.2),
    "Whisper": (_whisper, 1.2),
    "ResNet-18": (partial(_timm, "resnet18.a1_in1k", True), None),
    "U-Net": (_unet, None),
    "BiLSTM": (_lstm, None),
    "MobileNetV2": (partial(_timm, "mobilenetv2_100", False), None),
    "ConvNeXt-T": (partial(_timm, "convnext_tiny", False), None),
}


def _onnx_runtime(module: object, call: dict) -> Callable[[], object]:
    """On an export at the call's own shapes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, (), path := Path(folder, "model.onnx"), kwargs=call, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {port.name: call[port.name].numpy() for port in session.get_inputs()})


def _error(result: object, expected: object) -> float:
    pairs = zip(tree_leaves(result), tree_leaves(expected), strict=True)
    return max(float((x.double() - y).norm() / y.norm()) for x, y in pairs)


def row(name: str) -> list[str]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    load, target = CASES[name]
    module, known, fresh = load()
    start = time.perf_counter()
    tuned = motune.tune(module.eval(), known, BUDGET, threads=1)
    effort = time.perf_counter() - start
    error = max(_error(tuned(**call), module(**call)) for call in fresh)
    fired, call = tuned.fallbacks, fresh[0]
    runners = {"PyTorch": module, "full": motune.compile(module, call, threads=1), "tuned": tuned}
    runners = {key: partial(run, **call) for key, run in runners.items()} | {"ORT": _onnx_runtime(module, call)}
    seconds = race(runners, threads=1, rounds=6)
    full, lowered = (min(seconds["PyTorch"], seconds["ORT"]) / seconds[key] for key in ("full", "tuned"))
    return [
        name,
        *(f"{1e3 * seconds[key]:.1f}" for key in ("PyTorch", "ORT")),
        f"{full:.2f}× {at_least(full, 1.0 if name in ('MobileNetV2', 'ConvNeXt-T') else 0.95)}",
        f"{lowered:.2f}× {at_least(lowered, target)}",
        f"{error:.1e} {at_most(error, BUDGET)}",
        f"{fired} of {len(fresh)}",
        f"{effort:.0f}",
    ]


def main() -> None:
    columns = ["Module", "PyTorch ms", "ONNX Runtime ms", "FP32", "Tuned", "Unseen error", "Fell back", "Tuning s"]
    show("Speedups over the faster of PyTorch and ONNX Runtime, at one thread.", columns, [*map(row, CASES)])
    call = partial(motune.compile(torch.nn.Linear(8, 8).eval(), (x := torch.ones(2, 8),), threads=1), x)
    overhead = 1e6 * race({"call": call}, threads=1)["call"]
    print(f"A call through tensors takes {overhead:.0f} µs {at_most(overhead, 50)}.")


if __name__ == "__main__":
    main()
