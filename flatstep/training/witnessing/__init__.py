"""The guard of an attached model: its own Python runs on every call, on placeholders and with no arithmetic.

Flattening notes the torch calls that a file is traced from. A `witness` compares each later call of the model with
that tape. Whatever Python has read, a change that matters shows as another call or another argument. If the calls part,
those so far are made for real and the same Python goes on eagerly, so it never runs twice.
"""
