"""Exports image classifiers from PyTorch to ONNX. It needs neither motune nor the rest of this folder.

pip install torch transformers onnx onnxscript
python benchmarks/export_models.py models/
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

MODELS = {"resnet-50": "microsoft/resnet-50", "vit-base": "google/vit-base-patch16-224"}


def export(repository: str, path: Path) -> None:
    model = AutoModelForImageClassification.from_pretrained(repository).eval()
    # An example with a batch of 1 would fix that axis.
    example = torch.zeros(2, 3, 224, 224)
    axes = {"pixel_values": {0: "batch"}}
    torch.onnx.export(model, (example,), path, input_names=[*axes], output_names=["logits"], dynamic_shapes=axes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to write the models")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, repository in MODELS.items():
        export(repository, folder / f"{name}.onnx")
