"""Front ends: each turns one kind of program into graphs."""
