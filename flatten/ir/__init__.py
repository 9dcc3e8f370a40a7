"""The traced step as plain data, which tracing makes and folding prints. No torch here."""
