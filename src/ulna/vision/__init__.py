"""What detectors and segmenters find, in a photo's own coordinates. This needs only NumPy, and Pillow to draw."""

from ulna.vision.decoding import Decoder
from ulna.vision.detection import Detection
from ulna.vision.drawing import draw

__all__ = ["Decoder", "Detection", "draw"]
