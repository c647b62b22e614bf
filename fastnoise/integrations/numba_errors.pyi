ERRORS: list[tuple[type[Exception], str]]
