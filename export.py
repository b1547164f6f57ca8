"""A trained model as ONNX files, which sherpa-onnx runs on phones, in browsers and live, or as
safetensors, to hand on.

Try: python export.py runs/demo exported/
"""

from argparse import Namespace
from importlib.util import find_spec

from commands.flags import add_overwrite
from console import Parser, UserError, command, expanded, within

_LIBRARIES = "onnx", "onnxscript", "onnxruntime"


def flags(argv: list[str]) -> Namespace:
    parser = Parser("export.py", description="Write a model for sherpa-onnx, or for the hub.")
    add = parser.add_argument
    add("run", help="a run folder, a checkpoint, or a published CTC model")
    add("folder", type=expanded, help="for its files")
    about = "onnx, for sherpa-onnx (the default), or safetensors, with a model card"
    add("--format", choices=("onnx", "safetensors"), default="onnx", help=about)
    about = "for a --streaming model: write the form that takes this much at a time"
    add("--chunk-ms", type=within(int, 20, 10_000), metavar="N", help=about)
    add_overwrite(parser)
    args = parser.read(argv)
    if args.chunk_ms and args.format != "onnx":
        raise UserError("--chunk-ms is for ONNX. Leave it out, and give it when you decode.")
    return args


def main(argv: list[str]) -> None:
    args = flags(argv)  # --help and mistakes end here, before torch takes seconds to load
    if args.format == "safetensors":
        from commands import export_safetensors

        return export_safetensors.write(args.run, args.folder, args.overwrite)
    if not all(map(find_spec, _LIBRARIES)):
        wanted = " ".join(_LIBRARIES)
        raise UserError(f"exporting needs the `export` extra. Install it: pip install {wanted}")
    from commands import export_onnx

    export_onnx.write(args.run, args.folder, args.chunk_ms, args.overwrite)


if __name__ == "__main__":
    command(main)
