"""What `--model` can name: a preset, `hf:ID_OR_FOLDER` or `file.py:function`."""
