"""Classify a photo with a ResNet-18 that is put together with the graph builder, from timm's weights.

    python examples/resnet18.py photo.jpg --labels imagenet_labels.txt

It needs `pip install huggingface_hub safetensors`. The first run downloads 47 MB.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ulna
from ulna import builder as nn

REPOSITORY = "timm/resnet18.a1_in1k"
# From the repository's config.json.
CLASSES, SIZE, CROP = 1000, 224, 0.95
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def resnet18(weights):
    """From RGB bytes, [batch, SIZE, SIZE, 3], to probabilities. Loading folds each batch norm into its convolution."""

    def layer(x, convolution, norm, strides=1):
        kernel = weights[f"{convolution}.weight"].transpose(0, 2, 3, 1)  # PyTorch has the channels second.
        x = nn.conv(x, kernel, strides=strides, padding=kernel.shape[1] // 2)
        return nn.batch_norm(x, *(weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias")))

    def block(x, name, strides):
        y = nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1", strides))
        y = layer(y, f"{name}.conv2", f"{name}.bn2")
        shortcut = x if strides == 1 else layer(x, f"{name}.downsample.0", f"{name}.downsample.1", strides)
        return nn.relu(y + shortcut)

    image = nn.input("image", ["batch", SIZE, SIZE, 3], "uint8")
    x = (image.astype("float32") / 255 - MEAN) / DEVIATION
    x = nn.max_pool(nn.relu(layer(x, "conv1", "bn1", strides=2)), 3, strides=2, padding=1)
    for stage, strides in enumerate((1, 2, 2, 2), 1):
        x = block(block(x, f"layer{stage}.0", strides), f"layer{stage}.1", 1)
    logits = nn.dense(x.mean(axis=(1, 2)), weights["fc.weight"], weights["fc.bias"])
    return nn.graph({"probabilities": nn.softmax(logits)})


def read_photo(path):
    """The square at the photo's middle, as timm crops it."""
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file).convert("RGB")
    (width, height), side = photo.size, min(photo.size) * CROP
    box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    return np.asarray(photo.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box))


def read_labels(path):
    """Many lists start with a "background" class, which this model lacks."""
    labels = path.read_text(encoding="utf-8").strip().splitlines()
    if len(labels) not in (CLASSES, CLASSES + 1):
        raise ValueError(f"{path} has {len(labels)} lines, and the model has {CLASSES} classes")
    return labels[-CLASSES:]


def main():
    parser = argparse.ArgumentParser(description="Print the five likeliest ImageNet classes for a photo.")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path, help="the classes' names, one a line; by default they are numbered")
    arguments = parser.parse_args()
    try:
        photo = read_photo(arguments.photo)
        labels = read_labels(arguments.labels) if arguments.labels else [f"class {n}" for n in range(CLASSES)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with ulna.load(resnet18(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))) as model:
        (probabilities,) = model.run(photo[None])["probabilities"]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
