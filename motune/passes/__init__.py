"""The passes between a captured graph and a compiled program. Importing this package registers them."""
