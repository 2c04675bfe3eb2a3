"""Speak a sentence with a Piper voice, into a WAV file.

    python examples/speak.py "Turn on the kitchen lights." --output speech.wav

It needs `pip install huggingface_hub piper-tts`, which turns the text into phonemes. The first run downloads 64 MB.
"""

import argparse
import json
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

import ulna

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def speak(text, seed):
    """The samples of each sentence, and their rate."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_text(encoding="utf-8"))
    scales = np.float32([config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")])
    sentences = []
    # The model draws noise, and works out how long its result is, as it runs.
    with ulna.load(hf_hub_download(REPOSITORY, VOICE), seed=seed) as model:
        for phonemes in filter(None, EspeakPhonemizer().phonemize(config["espeak"]["voice"], text)):
            ids = np.int64([phonemes_to_ids(phonemes, config["phoneme_id_map"])])
            outputs = model.run({"input": ids, "input_lengths": np.int64([ids.size]), "scales": scales})
            sentences.append(outputs["output"].ravel())
    return sentences, config["audio"]["sample_rate"]


def main():
    parser = argparse.ArgumentParser(description="Speak English text into a WAV file.")
    parser.add_argument("text")
    parser.add_argument("--output", type=Path, default="speech.wav")
    parser.add_argument("--seed", type=int, help="to speak it the same way every time")
    arguments = parser.parse_args()
    sentences, rate = speak(arguments.text, arguments.seed)
    if not sentences:
        parser.error("the text has nothing to speak")
    sound = np.concatenate(sentences)
    try:
        with arguments.output.open("wb") as stream, wave.open(stream, "wb") as file:
            file.setparams((1, 2, rate, len(sound), "NONE", ""))
            file.writeframes(np.rint(sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    except OSError as error:
        parser.error(str(error))
    print(f"{len(sound) / rate:.1f} seconds in {arguments.output}")


if __name__ == "__main__":
    main()
