"""PopART's way of keeping an optimizer's state among an ONNX model's initializers."""
