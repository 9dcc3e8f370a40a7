"""Ask a model for a patch: the prompt, the providers that answer it, and the forms that an edit can take."""
