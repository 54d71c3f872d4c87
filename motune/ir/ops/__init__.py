"""The operators, by family. Each is a frozen dataclass with a type rule and a meaning in NumPy."""
