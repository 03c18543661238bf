"""Trained policies: loading, evaluating, ONNX and video."""
