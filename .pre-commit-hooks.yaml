- id: ckptfmt-validate
  name: validate checkpoints
  description: Check committed checkpoints for damage and, with --schema, for drift.
  entry: ckptfmt validate
  language: python
  files: (\.(ckptfmt|safetensors|pt|pth|ckpt|onnx|h5|hdf5|keras|npz|msgpack)|(^|/)ckptfmt\.json)$
  # A shard is no checkpoint by itself. It is checked through its folder's ckptfmt.json.
  exclude: (^|/)shard-[0-9-]{1,40}-[0-9a-f]{16}\.ckptfmt$
