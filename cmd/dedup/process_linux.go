package main

import "syscall"

// dieWithParent is for a dedup that is killed, and no longer renews the lease.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }
