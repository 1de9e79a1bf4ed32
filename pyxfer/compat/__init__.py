"""Replacements that let programs written for other transfer engines run on pyxfer."""

__all__: list[str] = []
