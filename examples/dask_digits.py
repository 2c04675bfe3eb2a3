"""Spread a data set over a Dask cluster. It needs `pip install "dask[distributed]"`.

This cluster is two processes on this machine. For several machines, give `Client` their scheduler's address:
each worker then compiles the model for its own processor, and needs Ulna but not the model's file.
"""

from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster
from PIL import Image

import ulna

HERE = Path(__file__).parent


def classify(images: np.ndarray, model: ulna.Model) -> list[int]:
    (image,), (digit,) = model.inputs, model.outputs
    real = images.reshape(-1, *image.shape) / 127.5 - 1
    return [int(model.run(image.quantize(pixels))[digit.name].argmax()) for pixels in real]


def noisy_sevens(count: int) -> np.ndarray:
    seven = np.asarray(Image.open(HERE / "seven.png").resize((8, 8)))
    return np.clip(seven + np.random.default_rng(0).normal(0, 150, (count, 8, 8)), 0, 255)


def main() -> None:
    model = ulna.load(HERE / "digits.tflite", threads=1)  # The workers are what fills the cores.
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        (everywhere,) = client.scatter([model], broadcast=True, hash=False)  # Each worker loads it once.
        parts = client.gather(client.map(classify, np.split(noisy_sevens(1000), 10), model=everywhere))
    print("How often each digit was read:", np.bincount(np.concatenate(parts), minlength=10).tolist())


if __name__ == "__main__":
    main()
