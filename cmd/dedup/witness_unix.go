//go:build unix

package main

import (
	"errors"
	"io"
	"os/exec"
	"syscall"
)

// A witness tells Ctrl+C from `kill -INT`. The terminal sends its signals to dedup's whole
// process group, so the command has had them, and many programs take a second one as an order
// to quit without tidying up. kill reaches dedup alone, which must pass the signal on.
//
// Go does not say who sent a signal. So an idle shell waits in the same group, and ends with
// the usual status if a signal to stop reaches it too. It also ends when its input does,
// and so never outlives dedup.
type witness struct {
	shell *exec.Cmd
	input io.Closer
}

const witnessScript = `trap 'exit 129' HUP; trap 'exit 130' INT; trap 'exit 131' QUIT; trap 'exit 143' TERM; trap '' USR1 USR2; echo; read line; exit 0`

// startWitness returns nil if it fails, as where there is no shell. A nil witness sees
// nothing, so a signal may then come twice, which is better than not at all.
func startWitness() *witness {
	// With "dedup" in its name, `pkill -INT -f dedup` would reach it too, and pass for Ctrl+C.
	shell := exec.Command("/bin/sh", "-c", witnessScript, "signal-witness")
	shell.Env = []string{} // some variables change what a shell does at its start
	input, inputErr := shell.StdinPipe()
	output, outputErr := shell.StdoutPipe()
	if errors.Join(inputErr, outputErr) != nil || shell.Start() != nil {
		return nil
	}
	// The line comes once the traps are set. If the shell ends instead, its status says why.
	_, _ = output.Read(make([]byte, 1))
	return &witness{shell, input}
}

func (w *witness) is(pid int) bool { return w != nil && w.shell.Process.Pid == pid }

// dismiss ends the witness, and returns the signal that it saw, or 0. No wait is needed
// for a signal to arrive: one that is pending is handled before the end of the input.
func (w *witness) dismiss() syscall.Signal {
	if w == nil {
		return 0
	}
	_ = w.input.Close()
	_ = w.shell.Process.Signal(syscall.SIGCONT) // Ctrl+Z may have stopped it
	_ = w.shell.Wait()                          // the status tells
	if w.shell.ProcessState == nil {
		return 0
	}
	status := shellStatus(w.shell.ProcessState.Sys().(syscall.WaitStatus))
	return syscall.Signal(max(status-exitSignal, 0))
}
