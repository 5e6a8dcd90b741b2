//go:build unix

package main

import (
	"os"
	"os/exec"
	"syscall"
	"time"
)

var forwarded = []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}

// A process has a group of its own, so that its children get its signals too. Under
// a terminal it stays in this one's group, or it could not prompt, and Ctrl+Z would miss it.
type process struct {
	*exec.Cmd
	family family // in place of a group
}

func newProcess(cmd *exec.Cmd) *process {
	terminal, err := os.Open("/dev/tty")
	if err == nil {
		_ = terminal.Close()
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: err != nil}
	dieWithParent(cmd.SysProcAttr)
	return &process{Cmd: cmd}
}

func (p *process) forward(sig os.Signal) {
	if fromKeyboard := sig == syscall.SIGINT || sig == syscall.SIGQUIT; fromKeyboard && !p.SysProcAttr.Setpgid {
		p.send(0) // they have had it; this finds them, for stop
	} else {
		p.send(sig.(syscall.Signal))
	}
}

// send reports whether anyone was left to get the signal.
func (p *process) send(sig syscall.Signal) bool {
	if p.SysProcAttr.Setpgid {
		return syscall.Kill(-p.Process.Pid, sig) == nil
	}
	return p.family.signal(p.Process, sig)
}

func (p *process) stop(grace time.Duration) {
	p.send(syscall.SIGTERM)
	// A shell may end at once, and leave its children to tidy up.
	for end := time.Now().Add(grace); p.send(0); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			p.send(syscall.SIGKILL)
			return
		}
	}
}
