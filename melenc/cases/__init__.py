"""`melenc cases`: ONNX Runtime's operator test files, and benchmark files, run on melenc's operators."""
