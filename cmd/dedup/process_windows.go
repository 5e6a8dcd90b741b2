package main

import (
	"os"
	"os/exec"
	"time"
)

var forwarded = []os.Signal{os.Interrupt}

type process struct{ *exec.Cmd }

func newProcess(cmd *exec.Cmd) process { return process{cmd} }

// forward has nothing to do: the console has sent Ctrl+C to both processes.
func (process) forward(os.Signal) {}

func (p process) stop(time.Duration) {
	_ = p.Process.Kill() // fails only if it has ended
}
