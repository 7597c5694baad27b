"""Every op in plain NumPy: slow, and the measure of the other back ends."""
