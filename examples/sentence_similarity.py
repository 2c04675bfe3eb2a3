"""How alike sentences are in meaning, by the all-MiniLM-L6-v2 transformer in ONNX form.

    python examples/sentence_similarity.py "A man is eating." "Someone has a meal." "The train is late."

It needs `pip install huggingface_hub 'tokenizers>=1'`. The first run downloads 90 MB, or 23 MB with --quantized.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import ulna

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256


def embed(sentences, quantized=False):
    """A vector of length 1 for each sentence."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    # Padded only to the longest sentence: the model takes any length, with no resize call.
    encodings = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(MOST_TOKENS))
    inputs = {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    }
    path = hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx" if quantized else "onnx/model.onnx")
    with ulna.load(path) as model:
        tokens = model.run(inputs)["last_hidden_state"]
    sums = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description="Rank sentences by their cosine similarity to the first.")
    parser.add_argument("first")
    parser.add_argument("others", nargs="+", metavar="other")
    parser.add_argument("--quantized", action="store_true", help="use the 8-bit model")
    arguments = parser.parse_args()
    vectors = embed([arguments.first, *arguments.others], arguments.quantized)
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], arguments.others, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
