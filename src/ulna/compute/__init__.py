"""Single functions on arrays, in the manner of the Arm Compute Library, on any backend.

    image = compute.TensorInfo((1080, 1920), "uint8")
    assert compute.multiply.validate(image, image, scale=1 / 255)
    multiply = compute.multiply.configure(image, image, scale=1 / 255)
    multiply(a, b, out=product)

The functions and types named here are public; the submodules are not.
"""

from ulna import builder
from ulna.compute import activations, arithmetic, boxes, fourier, layers, matrices, recurrent, regions, unpooling
from ulna.compute.function import Configured, Function, Status, TensorInfo
from ulna.compute.matrices import QuantizeDown, QuantizeDownFixedPoint, QuantizeDownFloat

activation = Function(activations.activation)

add = Function(arithmetic.add)
bitwise_and = Function(arithmetic.bitwise_and)
bitwise_not = Function(arithmetic.bitwise_not)
bitwise_or = Function(arithmetic.bitwise_or)
bitwise_xor = Function(arithmetic.bitwise_xor)
cast = Function(arithmetic.cast)
compare = Function(arithmetic.compare)
complex_multiply = Function(arithmetic.complex_multiply)
dequantize = Function(arithmetic.dequantize)
multiply = Function(arithmetic.multiply)
quantize = Function(arithmetic.quantize)
round = Function(arithmetic.round)
subtract = Function(arithmetic.subtract)

gemm = Function(matrices.gemm)
gemm_lowp = Function(matrices.gemm_lowp)
gemm_lowp_output_stage = Function(matrices.gemm_lowp_output_stage)

fft1d = Function(fourier.fft1d)
fft2d = Function(fourier.fft2d)
bounding_box_transform = Function(boxes.bounding_box_transform)
generate_proposals = Function(boxes.generate_proposals)
prior_box = Function(boxes.prior_box)
crop_resize = Function(regions.crop_resize)
roi_align = Function(regions.roi_align)
roi_pool = Function(regions.roi_pool)
max_pool_with_indices = Function(unpooling.max_pool_with_indices)
max_unpool = Function(unpooling.max_unpool)
qlstm = Function(recurrent.qlstm)

arange = Function(layers.arange)
argmax = Function(layers.argmax)
argmin = Function(layers.argmin)
copy = Function(layers.copy)
fill = Function(layers.fill)
flatten = Function(layers.flatten)
mean_std_norm = Function(layers.mean_std_norm)
reduce = Function(layers.reduce)
reshape = Function(layers.reshape)
reverse = Function(layers.reverse)
rnn = Function(layers.rnn)
slice = Function(layers.slice)
transpose = Function(layers.transpose)
unstack = Function(layers.unstack)

absolute = Function(builder.absolute)
average_pool = Function(builder.average_pool)
batch_norm = Function(builder.batch_norm)
batch_to_space = Function(builder.batch_to_space)
channel_shuffle = Function(builder.channel_shuffle)
concatenate = Function(builder.concatenate)
conv = Function(builder.conv)
conv_transpose = Function(builder.conv_transpose)
dense = Function(builder.dense)
depth_to_space = Function(builder.depth_to_space)
detection_post_process = Function(builder.detection_post_process)
divide = Function(builder.divide)
exp = Function(builder.exp)
floor = Function(builder.floor)
instance_norm = Function(builder.instance_norm)
l2_normalize = Function(builder.l2_normalize)
l2_pool = Function(builder.l2_pool)
leaky_relu = Function(builder.leaky_relu)
local_response_norm = Function(builder.local_response_norm)
log = Function(builder.log)
log_softmax = Function(builder.log_softmax)
lstm = Function(builder.lstm)
matmul = Function(builder.matmul)
max_pool = Function(builder.max_pool)
maximum = Function(builder.maximum)
minimum = Function(builder.minimum)
negative = Function(builder.negative)
pad = Function(builder.pad)
power = Function(builder.power)
resize = Function(builder.resize)
rsqrt = Function(builder.rsqrt)
scatter_nd = Function(builder.scatter_nd)
sin = Function(builder.sin)
softmax = Function(builder.softmax)
space_to_batch = Function(builder.space_to_batch)
space_to_depth = Function(builder.space_to_depth)
split = Function(builder.split)
squared_difference = Function(builder.squared_difference)
stack = Function(builder.stack)
take = Function(builder.take)
tile = Function(builder.tile)
where = Function(builder.where)

__all__ = [
    "Configured",
    "Function",
    "QuantizeDown",
    "QuantizeDownFixedPoint",
    "QuantizeDownFloat",
    "Status",
    "TensorInfo",
    "absolute",
    "activation",
    "add",
    "arange",
    "argmax",
    "argmin",
    "average_pool",
    "batch_norm",
    "batch_to_space",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "bounding_box_transform",
    "cast",
    "channel_shuffle",
    "compare",
    "complex_multiply",
    "concatenate",
    "conv",
    "conv_transpose",
    "copy",
    "crop_resize",
    "dense",
    "depth_to_space",
    "dequantize",
    "detection_post_process",
    "divide",
    "exp",
    "fft1d",
    "fft2d",
    "fill",
    "flatten",
    "floor",
    "gemm",
    "gemm_lowp",
    "gemm_lowp_output_stage",
    "generate_proposals",
    "instance_norm",
    "l2_normalize",
    "l2_pool",
    "leaky_relu",
    "local_response_norm",
    "log",
    "log_softmax",
    "lstm",
    "matmul",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "maximum",
    "mean_std_norm",
    "minimum",
    "multiply",
    "negative",
    "pad",
    "power",
    "prior_box",
    "qlstm",
    "quantize",
    "reduce",
    "reshape",
    "resize",
    "reverse",
    "rnn",
    "roi_align",
    "roi_pool",
    "round",
    "rsqrt",
    "scatter_nd",
    "sin",
    "slice",
    "softmax",
    "space_to_batch",
    "space_to_depth",
    "split",
    "squared_difference",
    "stack",
    "subtract",
    "take",
    "tile",
    "transpose",
    "unstack",
    "where",
]
