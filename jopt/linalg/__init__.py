"""Linear algebra and array helpers that are invariant under rescaling."""
