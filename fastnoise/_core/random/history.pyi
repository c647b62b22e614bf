from typing import final

@final
class Period: ...

@final
class History: ...
