"""Matrix products: how weights are laid out, unpacked and multiplied."""
