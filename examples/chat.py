"""Chat with SmolLM2-135M-Instruct. Its answers are printed as they come.

    python examples/chat.py "What is the capital of France?"     # with no message, it reads them from the terminal

It needs `pip install huggingface_hub safetensors 'tokenizers>=1'`. The first run downloads 270 MB, from which
llama_onnx.py writes an ONNX file of 160 MB into the user's cache folder.
"""

import argparse
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from llama_onnx import converted
from tokenizers import Tokenizer

import ulna

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, KEY_HEADS, HEAD_SIZE, CONTEXT = 30, 3, 64, 8192  # From the repository's config.json.
SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def chat(messages, most_tokens):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    slots = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    # Each run appends to the keys and values of the one before, in place. Only the first is given a cache.
    carry = {f"past_key_values.{slot}": f"present.{slot}" for slot in slots}
    cache = dict.fromkeys(carry, np.zeros((1, KEY_HEADS, 0, HEAD_SIZE), np.float32))
    unread, length = list(tokenizer.encode(SYSTEM).ids), 0

    with ulna.load(converted(REPOSITORY), carry=carry) as model:
        for message in messages:
            unread += tokenizer.encode(TURN.format(message)).ids
            text = tokenizer.decode_stream()
            for _ in range(most_tokens):
                if (length := length + len(unread)) > CONTEXT:
                    sys.exit(f"\nthe conversation is longer than the model's {CONTEXT} tokens")
                inputs = {"input_ids": np.array([unread], np.int64), "attention_mask": np.ones((1, length), np.int64)}
                token = int(model.run(inputs | cache)["logits"][0, -1].argmax())
                cache, unread = {}, []
                if token == tokenizer.token_to_id("<|im_end|>"):
                    break
                unread = [token]
                print(text.step(token) or "", end="", flush=True)
            print()


def typed_messages():
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()


def main():
    parser = argparse.ArgumentParser(description="Chat with SmolLM2. It always takes the likeliest token.")
    parser.add_argument("messages", nargs="*", metavar="message")
    parser.add_argument("--most-tokens", type=int, default=256, help="in one answer")
    arguments = parser.parse_args()
    chat(arguments.messages or typed_messages(), arguments.most_tokens)


if __name__ == "__main__":
    main()
