"""A Llama-style model in llama.cpp, quantised by llama.cpp itself from the same weights."""

import json
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  Lets safetensors read bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def write_gguf(repository: str, path: Path) -> Path:
    """At float32."""
    config, tokens = (
        json.loads(Path(hf_hub_download(repository, x)).read_text()) for x in ("config.json", "tokenizer.json")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokens["model"]["vocab"], key=tokens["model"]["vocab"].get))
    writer.add_token_merges(tokens["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weight = stored.astype(np.float32)
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs of a head, and the checkpoint its two halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Llama:
    """At one thread, with llama.cpp's other defaults."""

    def __init__(self, source: Path, kind: str) -> None:
        path, options = source.with_name(f"{kind}.gguf"), llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp._logger.set_verbose(False)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), options):
            raise SystemExit(f"llama.cpp could not quantise {source}")
        self._model = llama_cpp.Llama(
            str(path), n_ctx=512, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False
        )

    def reset(self) -> None:
        self._model.reset()

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        """The logits after these tokens."""
        self._model.eval(ids.tolist())
        logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self._model.n_vocab(),)).copy()
