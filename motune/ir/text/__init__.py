"""The printer and the parser for the IR's text form, which `.moir` files hold and `docs/ir.md` specifies."""
