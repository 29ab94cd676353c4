from ckptfmt._frameworks.torch.flat_keys import checkpoint_of

__all__ = ["checkpoint_of"]
