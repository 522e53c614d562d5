"""Generated inputs, each read by Stagger and by the library that defines the answer."""
