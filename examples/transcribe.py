"""Transcribe a WAV file with Whisper tiny.

    python examples/transcribe.py speech.wav

It needs `pip install huggingface_hub 'tokenizers>=1'`. The first run downloads 150 MB.
"""

import argparse
import wave

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ulna

REPOSITORY = "Xenova/whisper-tiny"
# From the repository's config.json and preprocessor_config.json.
LAYERS, HEADS, HEAD_SIZE, MOST_TOKENS = 4, 6, 64, 448
RATE, SECONDS, WINDOW, HOP, BANDS = 16000, 30, 400, 160, 80


def read_sound(path):
    """One channel at Whisper's rate, from integer samples of any width."""
    with wave.open(path) as file:
        rate, width, channels = file.getframerate(), file.getsampwidth(), file.getnchannels()
        data = file.readframes(file.getnframes())
    if not (rate and (frames := len(data) // (width * channels)) * RATE // rate):
        raise ValueError("it holds no sound")
    samples = np.frombuffer(data, np.uint8, frames * width * channels).reshape(frames, channels, width)
    if width == 1:
        sound = samples[..., 0] / 128 - 1
    else:
        sound = np.ascontiguousarray(samples[..., -2:]).view("<i2")[..., 0] / 32768
    count = frames * RATE // rate
    return np.fft.irfft(np.fft.rfft(sound.mean(axis=1)), count) * count / frames


def log_mel(sound):
    """[1, BANDS, frames] for up to 30 seconds. The mel scale is Slaney's: linear up to 1 kHz, and logarithmic above."""
    padded = np.pad(np.pad(sound, (0, RATE * SECONDS - len(sound))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
    power = abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = [np.interp(np.fft.rfftfreq(WINDOW, 1 / RATE), band, [0, 2 / np.ptp(band), 0]) for band in corners]
    logarithms = np.log10(np.maximum(filters @ power.T, 1e-10))
    return (np.maximum(logarithms, logarithms.max() - 8)[None] / 4 + 1).astype(np.float32)


def load_encoder():
    """The export also gives every layer's attention weights, which are 200 MB that nothing here reads."""
    encoder = onnx.load(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx"))
    del encoder.graph.output[1:]
    return ulna.load(encoder.SerializeToString())


def transcribe(sound, language):
    """Yields the text of each 30 seconds."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    marks = ("startoftranscript", language, "transcribe", "notimestamps", "endoftext")
    *prompt, end = (tokenizer.token_to_id(f"<|{mark}|>") for mark in marks)
    if None in prompt:
        raise SystemExit(f"Whisper has no language {language!r}")
    # The keys and values of the text grow with each token. Those of the sound come from the first run.
    of_text, of_sound = (
        {f"past_key_values.{slot}": f"present.{slot}" for slot in slots}
        for side in ("decoder", "encoder")
        for slots in [[f"{layer}.{side}.{part}" for layer in range(LAYERS) for part in ("key", "value")]]
    )
    decoder_path = hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx")
    with load_encoder() as encoder, ulna.load(decoder_path, carry=of_text) as decoder:
        for start in range(0, len(sound), RATE * SECONDS):
            features = log_mel(sound[start : start + RATE * SECONDS])
            heard = {"encoder_hidden_states": encoder.run({"input_features": features})["last_hidden_state"]}
            empty = dict.fromkeys(of_text | of_sound, np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32))
            outputs = decoder.run(heard | empty | {"input_ids": np.int64([prompt]), "use_cache_branch": np.bool_([0])})
            heard |= {name: outputs[source] for name, source in of_sound.items()} | {"use_cache_branch": np.bool_([1])}
            tokens = []
            while (token := outputs["logits"][0, -1, : end + 1].argmax()) != end and len(prompt + tokens) < MOST_TOKENS:
                tokens.append(int(token))
                outputs = decoder.run(heard | {"input_ids": np.int64([[token]])})
            yield tokenizer.decode(tokens).strip()


def main():
    parser = argparse.ArgumentParser(description="Print what is said in a WAV file, a line for each 30 seconds.")
    parser.add_argument("sound")
    parser.add_argument("--language", default="en", help="that is spoken, such as en or de")
    arguments = parser.parse_args()
    try:
        sound = read_sound(arguments.sound)
    except (OSError, EOFError, ValueError, wave.Error) as error:
        parser.error(f"cannot read {arguments.sound} as a WAV file of integer samples: {error}")
    for text in transcribe(sound, arguments.language):
        print(text, flush=True)


if __name__ == "__main__":
    main()
