"""The workers' part of the sandbox. The controller's part is `flatten.control.sandboxing`.

Starting Python and torch takes seconds, so bubblewrap cannot start a rank. Instead, each machine's first zygote has it
build a team's namespaces and hold them (`box`), with only some of the files in them (`view`). The team's ranks are
forked into those (`entering`), connect to each other, and then give up their sockets (`sealing`). Where there can be
no namespaces, the ranks step behind a `fence` with the same files instead.
"""
