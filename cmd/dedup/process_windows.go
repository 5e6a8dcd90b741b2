package main

import (
	"os"
	"os/exec"
	"syscall"
	"time"
)

var (
	stopSignals = []os.Signal{os.Interrupt}
	forwarded   = stopSignals
)

// A process is the command alone: its children are not tracked on Windows.
type process struct{ cmd *exec.Cmd }

func (p *process) start(argv []string) error {
	p.cmd = newCommand(argv)
	if err := p.cmd.Start(); err != nil {
		return exitError{startFailureCode(err), err}
	}
	return nil
}

func (p *process) wait() (syscall.WaitStatus, error) {
	err := p.cmd.Wait()
	if p.cmd.ProcessState == nil {
		return syscall.WaitStatus{}, err
	}
	return p.cmd.ProcessState.Sys().(syscall.WaitStatus), nil
}

// forward has nothing to do: the console has sent Ctrl+C to both processes.
func (*process) forward(os.Signal) {}

func (p *process) stop(time.Duration, daemonPolicy, func()) {
	_ = p.cmd.Process.Kill() // fails only if it has ended
}

func (*process) dismissWitness() bool { return false }
func (*process) close()               {}
func superviseIfAsked()               {}
