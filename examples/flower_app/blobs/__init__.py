"""A Flower app. The lines that name Falkor are all that sets it apart from a plain one."""
