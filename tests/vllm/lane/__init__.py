#: A request with this token kills the worker `Planned`.
POISON = 31337
