"""What the delivered ONNX file keeps of a source that was ONNX."""

from secateur.spec.base import Record


class OnnxSource(Record):
    """The names and the metadata that code written for the source file relies on."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    metadata: dict[str, str]
