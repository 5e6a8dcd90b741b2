//go:build !linux

package testserver

import "os/exec"

// dieWithParent has no equivalent outside Linux.
func dieWithParent(*exec.Cmd) {}
