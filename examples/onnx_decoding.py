"""Tunes a language model that was exported with its cache, and writes with it.

pip install optimum-onnx
optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past models/smollm2
python examples/onnx_decoding.py models/smollm2
"""

import json
import sys
from pathlib import Path

import numpy as np

import motune

BUDGET = 0.03
LEVELS = ["int16", "int8r", "w4"]
TEXT = (
    "A compiler reads a program that a person wrote, and writes another that a machine can run. On the way it checks "
    "the program, and looks for work that need not be done. The river rose for three days, and on the fourth the town "
    "moved its market to the hill. Nobody could remember a wetter spring, although everybody claimed to. To make the "
    "bread, mix the flour with water and salt, leave it overnight, and bake it in a very hot oven for forty minutes."
)


class Decoder:
    """Feeds a model tokens, and its own cache. `run` takes the model's inputs, and gives its outputs by name."""

    def __init__(self, run, folder):
        self.run, self._config = run, json.loads(Path(folder, "config.json").read_text())
        self.reset()

    def reset(self):
        config, self._length = self._config, 0
        empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_dim"]), np.float32)
        layers = range(config["num_hidden_layers"])
        self._cache = {f"past_key_values.{layer}.{kind}": empty for layer in layers for kind in ("key", "value")}

    def inputs(self, ids):
        end = self._length + len(ids)
        mask, positions = np.ones((1, end), np.int64), np.arange(self._length, end)[None]
        return {"input_ids": ids[None], "attention_mask": mask, "position_ids": positions, **self._cache}

    def __call__(self, ids):
        """The logits after these tokens."""
        outputs = self.run(**self.inputs(ids))
        self._length += len(ids)
        self._cache = {name: outputs[name.replace("past_key_values", "present")] for name in self._cache}
        return outputs["logits"][0, -1]


def samples(folder, prompts, texts):
    """The prompts, and the last step of each text. The search compiles each length, so let them have few."""
    decoder = Decoder(None, folder)
    found = [*map(decoder.inputs, prompts)]
    decoder.run = motune.compile(Path(folder, "model.onnx"), found[0])
    for ids in texts:
        decoder.reset()
        decoder(ids[:-1])
        found.append(decoder.inputs(ids[-1:]))
    return found


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def perplexity_rise(reference, result):
    """On text that the original would write, perplexity grows by the exponential of the KL divergence.

    A new key or value hardly touches its own token's logits, but every later token reads it. So its error counts too.
    """
    expected, found = (log_softmax(outcome.value["logits"]) for outcome in (reference, result))
    count, names = expected.shape[1], reference.value.keys() - {"logits"}
    new = ([outcome.value[name][:, :, -count:] for outcome in (reference, result)] for name in names)
    lasting = np.mean([np.square(ours - theirs).sum() / np.square(theirs).sum() for theirs, ours in new])
    return float(np.expm1((np.exp(expected) * (expected - found)).sum(-1, dtype=float).mean()) + lasting)


def main(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).compile()
    ids = np.array(tokenizer.encode(TEXT).ids)
    known = samples(folder, [ids[:32], ids[32:64]], [ids[start : start + 48] for start in range(0, 48, 4)])
    tuned = motune.tune(Path(folder, "model.onnx"), known, BUDGET, metric=perplexity_rise, levels=LEVELS, holdout=[])
    print(tuned.report)
    decoder, written = Decoder(tuned, folder), tokenizer.encode("The best way to learn a language is").ids
    new = written
    for _ in range(60):
        new = [int(decoder(np.array(new)).argmax())]
        written = written + new
    print(tokenizer.decode(written))


if __name__ == "__main__":
    main(sys.argv[1])
