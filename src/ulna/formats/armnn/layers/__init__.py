"""What each Arm NN layer means in Ulna's operators, one module a family. Nothing here knows about files.

Quantized layers compute on real values, as Arm NN's reference backend does, except for sums of products, whose
integer form is much faster and within one step of that.
"""

from ulna.formats.armnn.layers import elementwise, linear, movement, recurrent, reduction  # noqa: F401
from ulna.formats.armnn.layers.call import MAPPINGS, Call, relabelled, requantized

__all__ = ["MAPPINGS", "Call", "relabelled", "requantized"]
