package main

import (
	"fmt"
	"os/exec"
	"syscall"
	"testing"

	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
)

// politeJob ends with 0 when it is told to, though its work is not done.
const politeJob = "trap 'exit 0' HUP INT QUIT TERM USR1 USR2; echo; read line; exit 1"

func stoppedBy(sig syscall.Signal) string {
	return fmt.Sprintf(`{"status":"stopped","exit_code":%d,`, exitSignal+sig)
}

func TestAJobThatIsAskedToStopHasNotSucceeded(t *testing.T) {
	t.Parallel()
	for _, sig := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM} {
		p := cmdtest.StartScript(t, testStore, "k", politeJob, "--json").AwaitLine()
		must(t, p.Process.Signal(sig))
		p.Want(exitSignal+int(sig), "", stoppedBy(sig))

		// The job may end before dedup has looked at its own copy of the signal.
		p = startJob(t, cmdtest.UnderTerminal(t), politeJob, "--json").AwaitLine()
		must(t, syscall.Kill(-p.Process.Pid, sig))
		p.Want(exitSignal+int(sig), "", stoppedBy(sig))
	}
	for key, sig := range map[string]syscall.Signal{"\x03": syscall.SIGINT, "\x1c": syscall.SIGQUIT} {
		for range 5 {
			keyboard, attach := cmdtest.OpenTerminal(t)
			p := startJob(t, attach, politeJob, "--json").AwaitLine()
			must(t, storetest.ErrOf(keyboard.WriteString(key)))
			p.Want(exitSignal+int(sig), "", stoppedBy(sig))
		}
	}
	// This job prints nothing, since on a busy machine it may be stopped before it could.
	cmdtest.StartScript(t, testStore, "k", "trap 'exit 0' TERM; read line", "--json", "--max-run=1s").Want(124, "", `{"status":"stopped","exit_code":124,`)
}

func TestOtherSignalsDoNotUndoASuccess(t *testing.T) {
	t.Parallel()
	const succeeded = `{"status":"succeeded","exit_code":0}`
	for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2} {
		p := cmdtest.StartScript(t, testStore, "k", politeJob, "--json").AwaitLine()
		must(t, p.Process.Signal(sig))
		p.Want(0, "", succeeded)
	}

	underNohup := func(cmd *exec.Cmd) {
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `trap '' HUP; exec "$@"`, "sh"}, cmd.Args...)
	}
	p := startJob(t, underNohup, "kill -HUP $$; echo; cat", "--json").AwaitLine()
	must(t, syscall.Kill(-p.Process.Pid, syscall.SIGHUP))
	must(t, p.In.Close())
	p.Want(0, "", succeeded)
}

func TestAnInterruptedJobLeavesNothingRunning(t *testing.T) {
	t.Parallel()
	for _, script := range []string{
		"trap 'exit 0' INT; (" + job + " &); read line",
		"trap 'exit 0' INT; (setsid " + job + " &); read line",
		"setsid -w " + job + "; echo next", // its parent dies of Ctrl+C at once, and then it looks like a daemon
	} {
		keyboard, attach := cmdtest.OpenTerminal(t)
		p := startJob(t, attach, script)
		job := awaitProcess(p)
		must(t, storetest.ErrOf(keyboard.WriteString("\x03")))
		wantExit(p, 130)
		if isRunning(job) {
			t.Errorf("the key is free, and the job of %q runs on", script)
		}
	}
}
