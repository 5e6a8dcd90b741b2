//go:build unix

package main

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup/internal/cmdtest"
)

// printSignals is a command that prints the signals that it gets, until SIGTERM. As the
// "parent" it starts two copies of itself: a "child" in its process group, and an "outsider"
// that leads another, as timeout(1) does.
func printSignals(role string) {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGTERM)
	start := func(role string) *os.Process {
		child := exec.Command(os.Args[0])
		child.Env, child.Stdout = append(os.Environ(), asSignalPrinter+"="+role), os.Stdout
		child.SysProcAttr = &syscall.SysProcAttr{Setpgid: role == "outsider"}
		dieWithParent(child.SysProcAttr)
		if err := child.Start(); err != nil {
			panic(err)
		}
		return child.Process
	}
	if role == "parent" {
		start("child")
		defer start("outsider").Kill() //nolint:errcheck // fails only if it has ended
	}
	fmt.Println("ready")
	for sig := range signals {
		switch {
		case sig == syscall.SIGTERM:
			return
		case role == "outsider":
			fmt.Println("the outsider got", sig)
		default:
			fmt.Println(sig)
		}
	}
}

// `pkill -INT -f dedup` would reach the witness too, and so pass for Ctrl+C.
func TestWitnessIsNotNamedAfterDedup(t *testing.T) {
	w := startWitness()
	defer w.dismiss()
	if line := w.shell.String(); strings.Contains(line, "dedup") {
		t.Errorf("its command line is %q", line)
	}
}

// The command may have ended of a signal to the group while dedup's own copy is still on its way.
func TestAStopRequestThatTheWitnessSawIsAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := process{witness: startWitness()}
		must(t, p.witness.shell.Process.Signal(syscall.SIGTERM))
		requests := make(chan os.Signal, 1)
		time.AfterFunc(signalPatience/2, func() { requests <- syscall.SIGTERM })
		if got := p.stopRequest(requests); got != syscall.SIGTERM {
			t.Errorf("the request is %d", got)
		}
	})
}

func TestNestedRunPassesOnEachSignalOnce(t *testing.T) {
	t.Parallel()
	run := []string{"run", "--key=k", "--retention=1h", "--max-run=30s", "--"}
	p := cmdtest.Start(t, testStore, slices.Concat(run, os.Args[:1], run, []string{"env", asSignalPrinter + "=child", os.Args[0]})...).AwaitLine()
	// Two copies of a signal often merge into one, so it takes several to be sure.
	for _, sig := range slices.Repeat([]os.Signal{syscall.SIGINT, syscall.SIGUSR1}, 10) {
		must(t, p.Process.Signal(sig))
		if line, err := p.Out.ReadString('\n'); strings.TrimSpace(line) != sig.String() {
			t.Fatalf("the command printed %q, %v; want %q", line, err, sig)
		}
	}
	must(t, p.Process.Signal(syscall.SIGTERM))
	if code, rest := p.Finish(); code != 130 || rest != "" {
		t.Errorf("dedup ended with %d, after %q", code, rest)
	}
}

// Many programs tidy up on one Ctrl+C and quit at once on a second, so one must not become two.
func TestCommandGetsEachInterruptOnce(t *testing.T) {
	t.Parallel()
	keyboard, attach := cmdtest.OpenTerminal(t)
	p := cmdtest.StartWith(t, attach, testStore, "run", "--key=k", "--retention=1h", "--max-run=30s", "--",
		"env", asSignalPrinter+"=parent", os.Args[0]).AwaitLine().AwaitLine().AwaitLine()
	wantLines := func(after string, want ...string) {
		t.Helper()
		var got []string
		for range want {
			line, err := p.Out.ReadString('\n')
			must(t, err)
			got = append(got, strings.TrimSpace(line))
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Fatalf("after %s, the command printed %q; want %q", after, got, want)
		}
	}
	press := func(key string) func() error {
		return func() error { _, err := keyboard.WriteString(key); return err }
	}
	kill := func(pid int, sig syscall.Signal) func() error {
		return func() error { return syscall.Kill(pid, sig) }
	}
	for _, step := range []struct {
		name string
		do   func() error
		want syscall.Signal
	}{
		{"kill -INT", kill(p.Process.Pid, syscall.SIGINT), syscall.SIGINT},
		{"Ctrl+C", press("\x03"), syscall.SIGINT},
		{"a second Ctrl+C", press("\x03"), syscall.SIGINT},
		{"kill -QUIT", kill(p.Process.Pid, syscall.SIGQUIT), syscall.SIGQUIT},
		{`Ctrl+\`, press("\x1c"), syscall.SIGQUIT},
		{"kill -INT of the group", kill(-p.Process.Pid, syscall.SIGINT), syscall.SIGINT},
		{"kill -HUP of the group", kill(-p.Process.Pid, syscall.SIGHUP), syscall.SIGHUP},
		{"a second kill -INT", kill(p.Process.Pid, syscall.SIGINT), syscall.SIGINT},
	} {
		must(t, step.do())
		wantLines(step.name, step.want.String(), step.want.String(), "the outsider got "+step.want.String())
		// dedup handles signals one by one, so a copy of the last would come before this.
		must(t, p.Process.Signal(syscall.SIGUSR1))
		wantLines(step.name+" and SIGUSR1", syscall.SIGUSR1.String(), syscall.SIGUSR1.String())
	}
	must(t, p.Process.Signal(syscall.SIGTERM))
	if code, rest := p.Finish(); code != 130 || rest != "" {
		t.Errorf("dedup ended with %d, after %q", code, rest)
	}
}
