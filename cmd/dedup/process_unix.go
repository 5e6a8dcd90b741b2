//go:build unix

package main

import (
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/term"
)

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}

// A process has a group of its own, so that its children get its signals too.
// On a terminal it stays in this one's group, or it could not read.
type process struct{ *exec.Cmd }

func newProcess(cmd *exec.Cmd) process {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: !term.IsTerminal(int(os.Stdin.Fd()))}
	dieWithParent(cmd.SysProcAttr)
	return process{cmd}
}

func (p process) forward(sig os.Signal) {
	if fromKeyboard := sig == syscall.SIGINT || sig == syscall.SIGQUIT; p.SysProcAttr.Setpgid || !fromKeyboard {
		p.send(sig.(syscall.Signal))
	}
}

// send reports whether anyone was left to get the signal.
func (p process) send(sig syscall.Signal) bool {
	if p.SysProcAttr.Setpgid {
		return syscall.Kill(-p.Process.Pid, sig) == nil
	}
	return p.Process.Signal(sig) == nil
}

func (p process) stop(ended <-chan error, grace time.Duration) {
	p.send(syscall.SIGTERM)
	// A shell may end at once, and leave its children to tidy up.
	for end := time.Now().Add(grace); p.send(0) && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
	p.send(syscall.SIGKILL)
	_ = <-ended
}
