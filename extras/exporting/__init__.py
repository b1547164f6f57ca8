"""A model as ONNX files that sherpa-onnx runs: `export.py`."""
