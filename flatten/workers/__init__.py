"""Warm torchrun workers.

The controller launches torchrun once (`pool`). Each of its ranks imports torch and waits (`zygote`).
For each job it forks a child (`child`), which makes a process group with its peers and runs the
methods of one object at the controller's call (`team`). All of them talk JSON over a private socket
(`channel`): torchrun's store has no authentication, so it carries nothing but the rendezvous.
"""
