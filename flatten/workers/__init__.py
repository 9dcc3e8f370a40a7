"""The controller's handle on warm torchrun workers. No torch here.

The controller launches torchrun once (`pool`). Each of its ranks imports torch and waits (`flatten.jobs.zygote`).
For each job it forks a child (`flatten.jobs.child`), which makes a process group with its peers and runs the
methods of one object at the controller's call (`team`). All of them talk JSON over a private socket
(`channel`), and meet through private files, so nobody else can hand them code. On another machine,
`lender` launches torchrun and carries its workers' connections to the controller's `cluster`, over a `link`.
"""
