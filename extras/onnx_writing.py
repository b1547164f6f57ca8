"""A form into ONNX files, in float32 and in int8, with nothing of this computer in them."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import takewhile
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from extras.onnx_forms import Chunked, Whole

_OPSET = 18


@contextmanager
def _quietly() -> Iterator[None]:
    """These libraries say much that is no concern of our user's."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _save(model: onnx.ModelProto, form: Whole | Chunked, path: Path) -> None:
    graph = model.graph
    del graph.value_info[:]  # the runtime works shapes out for itself
    for part in graph, *graph.node, *graph.initializer, *graph.input, *graph.output:
        del part.metadata_props[:]  # tracing leaves the source's paths here
        part.doc_string = ""
    onnx.helper.set_model_props(model, {key: str(value) for key, value in form.metadata.items()})
    onnx.save(model, path)


def write(form: Whole | Chunked, full: Path, small: Path) -> None:
    with _quietly(), torch.no_grad():
        form.eval()(*form.example)  # which fills the caches of filters, as tracing must not
        program = torch.onnx.export(
            form, form.example, input_names=form.inputs, output_names=form.outputs,
            dynamic_shapes=form.shapes, opset_version=_OPSET, dynamo=True, verbose=False,
        )  # fmt: skip
        assert program
        _save(model := program.model_proto, form, full)
        # All before the first convolution makes the features, whose range is too wide for 8 bits.
        front = takewhile(lambda node: node.op_type != "Conv", model.graph.node)
        quantize_dynamic(
            full, small, ["MatMul"], per_channel=True, weight_type=QuantType.QUInt8,
            nodes_to_exclude=[node.name for node in front],
        )  # fmt: skip
        _save(onnx.load(small), form, small)
