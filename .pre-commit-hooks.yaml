- id: ckptfmt-validate
  name: validate checkpoints
  description: Check committed checkpoints for damage and, with --schema, for drift.
  entry: ckptfmt validate
  language: python
  files: \.(ckptfmt|safetensors|pt|pth|ckpt|onnx|h5|hdf5|keras|npz|msgpack)$
