from secateur.data.tables.numbers import number  # noqa: F401
