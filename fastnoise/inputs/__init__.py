"""Users' matrices and labels, in the forms that the core reads."""
