"""Prints the vector of each text as JSON, as onnxruntime and Hugging Face's tokenizer compute it.

The arguments are a folder with `model.onnx` and `tokenizer.json`, and a JSON file with the texts.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

MAX_TOKENS = 256
TEXTS_PER_BATCH = 32


def main() -> None:
    model_dir, texts_file = map(Path, sys.argv[1:])
    texts: list[str] = json.loads(texts_file.read_text(encoding="utf-8"))
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    session = onnxruntime.InferenceSession(model_dir / "model.onnx")

    started_at = time.perf_counter()
    # Texts of similar length share a batch, as in sentence-transformers, so little is padding.
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    vectors: dict[int, list[float]] = {}
    for start in range(0, len(order), TEXTS_PER_BATCH):
        indexes = order[start : start + TEXTS_PER_BATCH]
        encodings = tokenizer.encode_batch([texts[index] for index in indexes])
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (session.run(None, inputs)[0] * mask[:, :, None]).sum(axis=1)
        units = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        vectors.update(zip(indexes, units.tolist(), strict=True))
    seconds = time.perf_counter() - started_at
    json.dump({"seconds": seconds, "vectors": [vectors[i] for i in range(len(texts))]}, sys.stdout)


if __name__ == "__main__":
    main()
