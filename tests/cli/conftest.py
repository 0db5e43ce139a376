from tests.cli.support import usual_variables, warm, write

__all__ = ["usual_variables", "warm", "write"]
