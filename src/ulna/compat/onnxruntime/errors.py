"""ONNX Runtime's exceptions, which share no base but `Exception`."""


class Fail(Exception):
    """The model has an operator, a type or a fault that keeps it from running."""


class InvalidArgument(Exception):
    """An input's name, type or shape, or an output's name, is wrong."""


class NoSuchFile(Exception):
    """The model's file cannot be read."""


class InvalidProtobuf(Exception):
    """The file is not an ONNX model, or is damaged."""


# Programs name the others in `except` clauses. Ulna reports their causes as one of the above.
class InvalidGraph(Exception): ...


class NotImplemented(Exception): ...


class RuntimeException(Exception): ...


class EPFail(Exception): ...
