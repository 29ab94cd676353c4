- id: ckptfmt-validate
  name: validate checkpoints
  description: Check committed checkpoints for damage and, with --schema, for drift.
  entry: ckptfmt validate --staged
  language: python
  # Checkpoints, and the files that lie beside the weights in a model's folder.
  files: \.(ckptfmt|safetensors|pt|pth|ckpt|onnx|h5|hdf5|keras|npz|msgpack|bin|pkl|json|txt|jinja|model|spm|tiktoken|bpe|codes|vocab|tokenizer)$
  # One process gets all the files, so that a folder is checked once.
  require_serial: true
